#!/usr/bin/env bash
# Sourced by scripts/with-hadoop: starts a KDC on loopback, gets the user a ticket, and adds the
# settings of a secure cluster. All daemons share one principal, since they share one JVM.
: "${home:?}"
realm=RIG.TEST
port=$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
export KRB5_CONFIG=$home/krb5.conf KRB5_KDC_PROFILE=$home/krb5.conf KRB5CCNAME=FILE:$home/ticket PATH=$PATH:/usr/sbin
cat >"$KRB5_CONFIG" <<END
[libdefaults]
default_realm = $realm
udp_preference_limit = 1
dns_lookup_kdc = false
dns_canonicalize_hostname = false
rdns = false
[kdcdefaults]
kdc_listen = 127.0.0.1:$port
kdc_tcp_listen = 127.0.0.1:$port
[realms]
$realm = {
    kdc = 127.0.0.1:$port
    database_name = $home/principals
    key_stash_file = $home/stash
}
END
keytab=$home/keytab
{
    kdb5_util create -s -P "$(head -c 16 /dev/urandom | base64)"
    for principal in hadoop/localhost HTTP/localhost "$(id -un)"; do
        kadmin.local addprinc -randkey "$principal"
        kadmin.local ktadd -k "$keytab" "$principal"
    done
} >"$home/kdc.log"
krb5kdc -n 2>>"$home/kdc.log" &
kdc=$!
until kinit -kt "$keytab" "$(id -un)" 2>>"$home/kdc.log"; do
    kill -0 "$kdc"
    sleep 0.1
done

HADOOP_OPTS+=" -Djava.security.krb5.conf=$KRB5_CONFIG"
settings=(hadoop.security.authentication=kerberos dfs.block.access.token.enable=true
    dfs.data.transfer.protection=privacy ignore.secure.ports.for.testing=true
    dfs.{namenode,datanode}".kerberos.principal=hadoop/localhost@$realm" dfs.{namenode,datanode}".keytab.file=$keytab"
    yarn.{resource,node}"manager.principal=hadoop/localhost@$realm" yarn.{resource,node}"manager.keytab=$keytab"
    "dfs.web.authentication.kerberos.principal=HTTP/localhost@$realm" "${settings[@]}")
