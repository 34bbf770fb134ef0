//! A real etcd, which asks its clients for certificates.

use std::net::SocketAddr;
use std::path::PathBuf;

use nix::sys::signal::Signal;

use super::{Client, Cluster, Invocation, Process, Sandbox, skip, wait_until};

/// Makes a CA, and one certificate that serves both the members and their clients. `$0` lists the members' addresses.
const CERTIFY: &str = r#"set -e; mkdir ../etcd; cd ../etcd
new='openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
$new -subj /CN=ca -keyout ca.key -out ca.pem
$new -subj /CN=member -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
    -addext "subjectAltName=$0" -addext basicConstraints=CA:FALSE"#;

/// Where one member runs. It takes clients at `address`, and other members at `peer_address`.
pub struct EtcdHost<'a> {
    pub client: Client<'a>,
    pub address: SocketAddr,
    pub peer_address: SocketAddr,
}

/// The members of one etcd. Dropping it kills them.
pub struct Etcd<'a> {
    programs: PathBuf,
    dir: PathBuf,
    hosts: Vec<EtcdHost<'a>>,
    members: Vec<Option<Process>>,
}

impl<'a> Etcd<'a> {
    /// Starts this many members on loopback. It skips the test and returns `None` if etcd is not installed.
    pub fn on_loopback(sandbox: &'a Sandbox, members: usize) -> Option<Self> {
        let host = |_| EtcdHost {
            client: sandbox.client(),
            address: Cluster::free_address(),
            peer_address: Cluster::free_address(),
        };
        Self::start(sandbox, (0..members).map(host).collect())
    }

    /// Starts a member on each host, and waits until they have a leader.
    pub fn start(sandbox: &'a Sandbox, hosts: Vec<EtcdHost<'a>>) -> Option<Self> {
        let programs = super::installed("etcd").join("bin");
        if !programs.join("etcd").exists() {
            skip("it needs etcd, which scripts/install-etcd installs");
            return None;
        }
        // A member on loopback dials itself from 127.0.0.1.
        let names = hosts.iter().map(|host| format!(",IP:{}", host.address.ip()));
        let names = format!("IP:127.0.0.1{}", String::from_iter(names));
        sandbox.command("").sh(CERTIFY).arg(names).finish().finished();
        let members = hosts.iter().map(|_| None).collect();
        let mut etcd = Self { programs, dir: sandbox.root().join("etcd"), hosts, members };
        (0..etcd.hosts.len()).for_each(|member| etcd.start_member(member));
        wait_until("etcd to answer", || etcd.etcdctl("get /").finish().code == 0);
        Some(etcd)
    }

    pub fn start_member(&mut self, member: usize) {
        let peer =
            |(number, host): (_, &EtcdHost)| format!("m{number}=http://{}", host.peer_address);
        let peers = Vec::from_iter(self.hosts.iter().enumerate().map(peer)).join(",");
        let (EtcdHost { client, address, peer_address }, dir) =
            (&self.hosts[member], self.dir.display());
        let options = format!(
            "--name m{member} --data-dir {dir}/m{member} --initial-cluster {peers}
             --listen-peer-urls http://{peer_address} --initial-advertise-peer-urls http://{peer_address}
             --listen-client-urls https://{address} --advertise-client-urls https://{address}
             --client-cert-auth --trusted-ca-file {dir}/ca.pem --cert-file {dir}/cert.pem --key-file {dir}/key.pem"
        );
        let etcd = client.command("").arg(self.programs.join("etcd")).words(&options);
        self.members[member] = Some(etcd.start_resident());
    }

    pub fn kill_member(&mut self, member: usize) {
        if let Some(process) = self.members[member].take() {
            process.signal(Signal::SIGKILL);
            process.finish();
        }
    }

    /// Returns the options with which a coordinator keeps its state here.
    pub fn options(&self) -> String {
        let (urls, dir) = (self.urls(), self.dir.display());
        format!(
            "--etcd {urls} --etcd-ca {dir}/ca.pem --etcd-cert {dir}/cert.pem --etcd-key {dir}/key.pem"
        )
    }

    /// Builds a command of etcd's own client, on the last member's host.
    pub fn etcdctl(&self, words: &str) -> Invocation<'a> {
        let (urls, dir) = (self.urls(), self.dir.display());
        let options = format!(
            "--endpoints {urls} --cacert {dir}/ca.pem --cert {dir}/cert.pem --key {dir}/key.pem"
        );
        let command =
            self.hosts.last().unwrap().client.command("").arg(self.programs.join("etcdctl"));
        command.words(&options).words(words)
    }

    fn urls(&self) -> String {
        Vec::from_iter(self.hosts.iter().map(|host| format!("https://{}", host.address))).join(",")
    }
}

impl Drop for Etcd<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            (0..self.members.len()).for_each(|member| self.kill_member(member));
        }
    }
}
