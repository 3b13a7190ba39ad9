#!/bin/sh
# Makes a self-signed certificate and two tokens for a daemon that other hosts reach by the given name.
set -eu

if [ $# -ne 2 ]; then
    echo "usage: $0 FOLDER HOST_NAME" >&2
    exit 2
fi
folder=$1 host=$2
case $host in
'' | *[!A-Za-z0-9._-]*)
    echo "$0: '$host' is not a host name; give one without a port" >&2
    exit 2
    ;;
esac
for file in tls.key tls.crt ca.crt token operator-token; do
    if [ -e "$folder/$file" ]; then
        echo "$0: $folder/$file exists, and a running job may depend on it; remove the folder first" >&2
        exit 1
    fi
done

umask 077
mkdir -p "$folder"
openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$folder/tls.key"
# With the loopback names, the operator's commands also work on the daemon's host and through a tunnel.
openssl req -x509 -key "$folder/tls.key" -days 825 -subj /CN=evictd -out "$folder/tls.crt" \
    -addext "subjectAltName=DNS:$host,DNS:localhost,IP:127.0.0.1"
cp "$folder/tls.crt" "$folder/ca.crt"
openssl rand -hex 32 >"$folder/token"
openssl rand -hex 32 >"$folder/operator-token"
