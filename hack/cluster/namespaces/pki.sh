# shellcheck shell=bash
# The cluster's certificates and kubeconfig files.

PKI=$STATE/pki

new_key() { openssl ecparam -name prime256v1 -genkey -noout -out "$PKI/$1.key"; }

new_authority() {
  install --directory --mode 700 "$PKI"
  new_key ca
  openssl req -x509 -days 365 -key "$PKI/ca.key" -subj /CN=kubetron-ca -addext keyUsage=keyCertSign -out "$PKI/ca.crt"
}

# new_certificate NAME SUBJECT EXTENSION
new_certificate() {
  new_key "$1"
  openssl req -x509 -days 365 -key "$PKI/$1.key" -subj "$2" -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" \
    -addext basicConstraints=CA:FALSE -addext "$3" -out "$PKI/$1.crt"
}

# new_user NAME SUBJECT: writes $PKI/NAME.conf.
new_user() {
  new_certificate "$1" "$2" extendedKeyUsage=clientAuth
  install --mode 600 /dev/stdin "$PKI/$1.conf" <<END
apiVersion: v1
kind: Config
clusters:
- name: kubetron
  cluster: {server: "https://$CONTROL_PLANE_IP:6443", certificate-authority: "$PKI/ca.crt"}
users:
- name: $1
  user: {client-certificate: "$PKI/$1.crt", client-key: "$PKI/$1.key"}
contexts:
- name: kubetron
  context: {cluster: kubetron, user: $1, namespace: default}
current-context: kubetron
END
}
