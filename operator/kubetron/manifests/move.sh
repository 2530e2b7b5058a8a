#!/bin/bash
# Copies a run's folder from one volume to another, and changes nothing on the first.
# Arguments: the two mounts, the folder, the recipe's UID, `required` or `optional`, and the other paths that the run reads.
set -euo pipefail
shopt -s nullglob globstar
IFS=
from=$1 to=$2 folder=$3 uid=$4 need=$5
shift 5
cd "$from"

# A copy gets its name only once it is whole and on the disk. It keeps the files' times, which the data's caches go by.
copy() {
  local target=$to/$1
  local partial=${target%/*}/.moving-$uid
  mkdir -p "${target%/*}"
  rm -rf "$partial"
  cp -a "./$1" "$partial"
  sync -f "$partial"
  if [[ -e $target ]] && ! rmdir "$target" 2>/dev/null; then
    mv -T "$target" "$target.before-$(date -u +%Y%m%dT%H%M%S)"
  fi
  mv -T "$partial" "$target"
  sync -f "$target"
}

checkpoints=("./$folder"/checkpoints/*/kubetron.json) there=("$to/$folder"/*)
if [[ $need == optional ]] && ((${#checkpoints[@]} == 0 || ${#there[@]} > 0)); then
  exit 0
fi
if [[ ! -f ./$folder/run.json ]]; then
  echo "the old claim has no run in $folder" >&2
  exit 1
fi
# What this same run left there on an earlier move is set aside.
if ((${#there[@]} > 0)) && ! grep -qsF "\"uid\": \"$uid\"" "$to/$folder/run.json"; then
  echo "the new claim already has other files in $folder; move them away" >&2
  exit 1
fi
copy "$folder"

# Each may be a file, a folder, a glob, or the prefix of prepared tokens.
for pattern; do
  for path in "$pattern" "$pattern".* $pattern; do
    if [[ -e ./$path && ! -e $to/$path ]]; then
      copy "${path%/}"
    fi
  done
done
