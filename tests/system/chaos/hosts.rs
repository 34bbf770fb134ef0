//! The hosts of one cluster, and the daemons on them. Each daemon has its own disk, cgroup and wall clock.

use std::fs;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::rig::{
    Client, Etcd, EtcdHost, FakeClock, Network, Outcome, Process, Role, Sandbox, TestCgroup,
    ThreadDisk, command_line, is_spare, wait_until,
};

/// The host of the coordinator. With a standby, it is that of the one that led before the present faults.
pub const COORDINATOR: usize = 0;
/// The hosts of the agents. Host K is node nK.
pub const NODES: RangeInclusive<usize> = 1..=3;
/// The host on which the user submits jobs and types commands.
pub const CLIENT: usize = 4;
/// The hosts of the standby and of etcd, if the cluster has them. No fault hits these.
const STANDBY: usize = 5;
const ETCD: usize = 6;
pub const PORT: u16 = 7000;
pub const NODE_TIMEOUT: Duration = Duration::from_secs(10);

/// The caches are small, so that they are usually full. With these caps, the coordinator's disk always has
/// more room than its logs must leave free.
const COORDINATOR_OPTIONS: &str = "--cache-size 4M --log-cap-total 16M";
const STANDBY_OPTIONS: &str = "--shared-dir ../both-heads --leader-timeout 4s";
const COORDINATOR_DISK: &str = "128m";
const AGENT_OPTIONS: &str = "--cores 4 --allow-root --cache-size 2M";
const AGENT_DISK: &str = "16m";

/// The coordinator or an agent, with what it runs on.
pub struct Daemon<'a> {
    /// `None` while it is down.
    process: Option<Process>,
    pub started: Instant,
    /// What the earlier processes have logged.
    old_log: String,
    /// An agent's token. It is given at every start, as the systemd unit does.
    token: String,
    pub cgroup: TestCgroup<'a>,
    /// The state directory.
    pub disk: ThreadDisk,
    pub clock: FakeClock,
}

impl Daemon<'_> {
    /// Sends a signal to the daemon, unless it has exited.
    pub fn signal(&mut self, signal: Signal) {
        if let Some(process) = &mut self.process
            && process.is_running()
        {
            process.signal(signal);
        }
    }

    /// Whether the daemon has exited, and [`Self::reap`] has not been called since.
    pub fn has_exited(&mut self) -> bool {
        self.process.as_mut().is_some_and(|process| !process.is_running())
    }

    /// Waits for the daemon to exit.
    #[track_caller]
    pub fn reap(&mut self) -> Outcome {
        wait_until("a daemon to exit", || self.has_exited());
        let outcome = self.process.take().unwrap().finish();
        self.old_log += &format!("{}--- exited with {}\n", outcome.stderr, outcome.code);
        outcome
    }

    /// Returns what all of the daemon's processes have logged.
    pub fn log(&self) -> String {
        self.old_log.clone() + &self.process.as_ref().map(Process::stderr).unwrap_or_default()
    }

    /// Lets the daemon and its jobs have only this many processes and threads more than they have now.
    pub fn limit_pids(&self, more: usize) {
        let mut counts = self.cgroup.groups.iter().map(|group| group.join("pids.current"));
        let count = counts.find_map(|file| fs::read_to_string(file).ok()).unwrap();
        self.cgroup.limit_pids(Some(count.trim().parse::<usize>().unwrap() + more));
    }

    /// Lists the shepherds on this host that have a job.
    pub fn shepherds(&self) -> Vec<Pid> {
        let has_job = |pid: &Pid| command_line(*pid) == "mpictl shepherd " && !is_spare(*pid);
        self.cgroup.processes().into_iter().filter(has_job).collect()
    }
}

/// A coordinator, three agents and a client, each on its own host.
pub struct Hosts<'a> {
    pub sandbox: &'a Sandbox,
    pub network: Network<'a>,
    /// The daemons, by host.
    pub daemons: Vec<Daemon<'a>>,
    standby: Option<(Daemon<'a>, Etcd<'a>)>,
}

impl<'a> Hosts<'a> {
    /// Makes the hosts, and starts no daemon. Skips the test and returns `None` if this machine cannot have them.
    pub fn new(sandbox: &'a Sandbox, has_standby: bool) -> Option<Self> {
        let make_daemon = |host| {
            let name = Self::name(host);
            let size = if NODES.contains(&host) { AGENT_DISK } else { COORDINATOR_DISK };
            Some(Daemon {
                process: None,
                started: Instant::now(),
                old_log: String::new(),
                token: String::new(),
                disk: ThreadDisk::new(&sandbox.root().join(&name), size)?,
                cgroup: TestCgroup::new(sandbox)?,
                clock: FakeClock::new(sandbox, &name)?,
            })
        };
        // The disks come first, since a host sees only the mounts that are older than it.
        let daemons = (COORDINATOR..CLIENT).map(make_daemon).collect::<Option<_>>()?;
        let standby = if has_standby { Some(make_daemon(STANDBY)?) } else { None };
        let network = Network::new(sandbox, if has_standby { ETCD } else { CLIENT })?;
        network.can_cut()?;
        let with_etcd = |daemon| {
            let [address, peer_address] =
                [2379, 2380].map(|port| (network.address(ETCD), port).into());
            let host = EtcdHost { client: network.client(ETCD), address, peer_address };
            Some((daemon, Etcd::start(sandbox, vec![host])?))
        };
        let standby = match standby {
            Some(daemon) => Some(with_etcd(daemon)?),
            None => None,
        };
        Some(Self { sandbox, network, daemons, standby })
    }

    /// Starts the standby, if the cluster has one, and waits until it stands by. The coordinator must lead.
    pub fn start_standby(&mut self) {
        let Some((standby, _)) = &self.standby else { return };
        let [from, to] =
            [&self.daemons[COORDINATOR], standby].map(|it| it.disk.path.join("ca.key"));
        fs::copy(from, to).unwrap();
        self.swap_coordinators();
        self.start(COORDINATOR);
        self.swap_coordinators();
        self.follow_leader();
    }

    pub fn standby_role(&self) -> Option<Role> {
        Role::in_log(&self.standby.as_ref()?.0.process.as_ref()?.stderr())
    }

    /// Makes the leader the one that the next faults hit, and waits until the other stands by.
    pub fn follow_leader(&mut self) {
        if self.standby_role() == Some(Role::Leader) {
            self.swap_coordinators();
        }
        wait_until("a standby", || {
            self.standby.is_none() || self.standby_role() == Some(Role::Standby)
        });
    }

    /// Stops the standby, if the cluster has one. It must not have panicked.
    pub fn stop_standby(&mut self) {
        if let Some((standby, _)) = &mut self.standby {
            standby.signal(Signal::SIGTERM);
            standby.reap();
            assert!(!standby.log().contains("panicked"), "{}", standby.log());
        }
    }

    fn swap_coordinators(&mut self) {
        std::mem::swap(&mut self.daemons[COORDINATOR], &mut self.standby.as_mut().unwrap().0);
        self.network.swap(COORDINATOR, STANDBY);
    }

    pub fn name(host: usize) -> String {
        match host {
            COORDINATOR => "coordinator".to_owned(),
            CLIENT => "client".to_owned(),
            STANDBY => "standby".to_owned(),
            node => format!("n{node}"),
        }
    }

    /// Returns a client on this host that has the admin's profile.
    pub fn admin_on(&self, host: usize) -> Client<'a> {
        let profile = self.daemons[COORDINATOR].disk.path.join("admin.toml");
        self.network.client(host).with_profile(profile)
    }

    /// Starts the host's daemon, and does not wait for it.
    pub fn start(&mut self, host: usize) {
        let (client, address) = (self.network.client(host), self.network.address(host));
        let daemon = &mut self.daemons[host];
        let etcd =
            self.standby.as_ref().map(|(_, etcd)| format!("{} {STANDBY_OPTIONS}", etcd.options()));
        let command = match host {
            COORDINATOR => client
                .mpictl(&format!("coordinator --listen {address}:{PORT} {COORDINATOR_OPTIONS}"))
                .words(&format!("--node-timeout {}", NODE_TIMEOUT.as_secs()))
                .words(&etcd.unwrap_or_default()),
            _ => client
                .mpictl(&format!("agent --name n{host} --token-file - {AGENT_OPTIONS}"))
                .input(&daemon.token),
        };
        let command = daemon.clock.apply_to(command.arg("--state-dir").arg(&daemon.disk.path));
        let enter = daemon.cgroup.wrapper();
        let enter: Vec<_> = enter.iter().map(String::as_str).collect();
        daemon.started = Instant::now();
        daemon.process = Some(command.under(&enter).start_resident());
    }

    /// Starts a node's agent with a new token and no credentials.
    pub fn enrol(&mut self, node: usize) {
        let token = self.admin_on(COORDINATOR).mpictl("token create").succeed();
        let daemon = &mut self.daemons[node];
        let _ = fs::remove_file(daemon.disk.path.join("credentials.toml"));
        daemon.token = token;
        self.start(node);
    }

    /// Waits until no job has a process, file, record, cgroup or shared memory on any host.
    pub fn assert_nothing_left(&self) {
        self.sandbox.assert_nothing_left();
        for node in NODES {
            let shares = self.daemons[node].disk.path.join("shares");
            wait_until(&format!("{shares:?} to be empty"), || {
                shares.read_dir().unwrap().count() == 0
            });
            self.daemons[node].cgroup.assert_no_job_left();
            let memory = self.network.client(node).command("ls -A --ignore *faketime* /dev/shm");
            assert_eq!(memory.succeed(), "", "shared memory is left on n{node}");
        }
    }
}
