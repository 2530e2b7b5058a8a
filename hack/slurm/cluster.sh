# shellcheck shell=bash
# A login node with slurmctld and sshd, and two compute nodes, each with a network stack and a name of its own.
# All of it runs inside the namespaces that slurm.sh has made, and its state is in their /run.

SUBNET=10.77.0
NODES=(1 2)
ETC=/run/etc
LOGS=/run/log

start_cluster() {
  export PATH=$PATH:/usr/sbin:/sbin
  unset "${!SLURM_@}" "${!SBATCH_@}" "${!SRUN_@}" SSH_AUTH_SOCK
  mount -t tmpfs -o mode=755 tmpfs /run
  mount -t tmpfs -o ro tmpfs /sys/fs/cgroup # Slurm then cannot reach the machine's
  mkdir -p "$ETC"/{slurm,ssh} "$LOGS" /run/{munge,slurmctld,sshd}
  mount_packages
  configure_hosts
  configure_slurm
  configure_ssh
  cover /etc "$ETC"

  hostname login
  ip link set lo up
  ip link add switch up type bridge
  ip address add "$SUBNET.254/24" dev switch
  mungekey --keyfile /run/munge/key
  munged --force --key-file /run/munge/key --seed-file /run/munge/seed --log-file "$LOGS/munged" </dev/null
  daemon slurmctld slurmctld -D
  daemon sshd /usr/sbin/sshd -D -e
  for node in "${NODES[@]}"; do start_node "$node"; done
  (await 60 "Slurm's nodes" nodes_are_idle) || { tail -n 20 "$LOGS"/* >&2 && exit 1; }
}

# daemon NAME COMMAND...
daemon() { setsid --fork "${@:2}" </dev/null &>>"$LOGS/$1"; }

start_node() {
  local name=node$1
  ip netns add "$name"
  ip link add "$name" up master switch type veth peer name eth0 netns "$name"
  ip -netns "$name" address add "$SUBNET.$1/24" dev eth0
  ip -netns "$name" link set lo up
  ip -netns "$name" link set eth0 up
  daemon "$name" nsenter --net="/run/netns/$name" unshare --uts sh -c "hostname $name && exec /usr/sbin/slurmd -D"
}

nodes_are_idle() { [[ $(sinfo --noheader --format '%D %t') == "${#NODES[@]} idle" ]]; }

configure_hosts() {
  local node
  {
    echo "127.0.0.1 localhost"
    echo "$SUBNET.254 login"
    for node in "${NODES[@]}"; do echo "$SUBNET.$node node$node"; done
  } >"$ETC/hosts"
  # root's home is not the machine's, so neither are its SSH keys and start-up files.
  printf '%s\n' 'root:*:0:0::/run/home:/bin/bash' 'sshd:*:65533:65534::/run/sshd:/bin/false' \
    'nobody:*:65534:65534::/:/bin/false' >"$ETC/passwd"
  mkdir /run/home
  echo 'root:*:1::::::' >"$ETC/shadow"
}

configure_slurm() {
  # The plugin for v2 would ask systemd for a scope, although nothing here uses a cgroup.
  echo CgroupPlugin=cgroup/v1 >"$ETC/slurm/cgroup.conf"
  cat >"$ETC/slurm/slurm.conf" <<END
ClusterName=kubetron
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd-%n
SlurmdPidFile=/run/slurmd-%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=node[1-${#NODES[@]}] CPUs=2 RealMemory=4096
PartitionName=main Nodes=ALL Default=YES
END
}

configure_ssh() {
  local key=$ETC/ssh/key
  ssh-keygen -q -t ed25519 -N '' -f "$key"
  echo "login $(<"$key.pub")" >"$ETC/ssh/ssh_known_hosts"
  echo "IdentityFile $key" >"$ETC/ssh/ssh_config"
  printf '%s\n' "HostKey $key" "AuthorizedKeysFile $key.pub" "PasswordAuthentication no" >"$ETC/ssh/sshd_config"
}
