//! examples/kubernetes: a real API server takes the manifests, and their commands then run as it
//! recorded them.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a panic is how a test fails")]
#![allow(clippy::disallowed_methods, reason = "a test may start bare threads and tasks")]

mod pod;
#[path = "../system/rig/mod.rs"]
#[allow(unused_macros, unused_imports, clippy::new_without_default, reason = "a shared module")]
pub mod rig;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use self::pod::{Pod, items, text};
use self::rig::{Invocation, Library, Network, Process, Sandbox, assert_mentions, wait_until};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// Returns the Service, the two Jobs and the Secret as stored, or `None` after a skip.
fn objects() -> Option<&'static Value> {
    static STORED: LazyLock<Option<Value>> = LazyLock::new(create);
    rig::root()?;
    if STORED.is_none() {
        rig::skip("it needs kube-apiserver, which scripts/install-kubernetes installs");
    }
    Some(&STORED.as_ref()?["items"])
}

/// Types the documented commands, in a namespace with the strictest of the Pod Security Standards.
fn create() -> Option<Value> {
    let cache = std::env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty());
    let cache = cache.map_or_else(|| std::env::home_dir().unwrap().join(".cache"), Into::into);
    cache.join("mpictl-tests/kubernetes/installed").metadata().ok()?;
    let docs = include_str!("../../docs/kubernetes.md").lines();
    let typed: Vec<_> = docs.filter(|line| line.contains("kubectl create ")).collect();
    let script = format!(
        "set -e; cd '{REPOSITORY}'
        kubectl create namespace strict >/dev/null
        kubectl config set-context --current --namespace strict >/dev/null
        kubectl label namespace strict pod-security.kubernetes.io/warn=restricted >/dev/null
        kubectl create job lax --image none --dry-run=server >\"$0\" 2>&1
        {{ {}; }} >/dev/null
        kubectl get service/pi job/pi job/pi-worker secret/pi --output json",
        typed.join("\n")
    );
    let sandbox = Sandbox::new();
    let bin = Path::new(env!("CARGO_BIN_EXE_mpictl")).parent()?.display();
    let command = sandbox.command("").env("PATH", format!("{bin}:/usr/bin:/bin"));
    let command = command.env("XDG_CACHE_HOME", cache);
    let command = command.arg(format!("{REPOSITORY}/scripts/with-kube-apiserver"));
    // A warning would be on stderr, as that for the lax Job shows.
    let stored = command.sh(&script).arg(sandbox.path("lax")).succeed();
    assert_mentions(&sandbox.read("lax"), &["would violate PodSecurity"]);
    Some(serde_json::from_str(&stored).unwrap())
}

struct Pods<'a> {
    launcher: Pod<'a>,
    workers: Vec<Pod<'a>>,
    program: PathBuf,
    _network: Network<'a>,
}

impl<'a> Pods<'a> {
    fn new(sandbox: &'a Sandbox) -> Option<Self> {
        let [service, launcher, workers, secret] = [0, 1, 2, 3].map(|at| Some(&objects()?[at]));
        let (service, launcher, workers, secret) = (service?, launcher?, workers?, secret?);
        let count = workers["spec"]["parallelism"].as_u64().unwrap() as usize;
        let network = Network::new(sandbox, count)?;
        let line = format!("{} {}", network.address(0), text(&service["metadata"]["name"]));
        let pod = |host, name, job| Pod::new((sandbox, &network, host), name, job, (secret, &line));
        let worker = |index| pod(index + 1, format!("pi-worker-{index}"), workers);
        Some(Self {
            launcher: pod(0, "pi-x7k2m".into(), launcher)?,
            workers: (0..count).map(worker).collect::<Option<_>>()?,
            program: Library::SystemOpenMpi.program("../../examples/pi")?,
            _network: network,
        })
    }

    fn start_workers(&self) -> Vec<Process> {
        self.workers.iter().map(|pod| pod.command(&self.program).start()).collect()
    }

    /// Without its `args`.
    fn launcher(&self) -> Invocation<'a> {
        self.launcher.command(&self.program)
    }
}

/// Finds the container's process 1, which is the child of `unshare`.
fn init(container: &Process) -> Pid {
    Pid::from_raw(children(container.pid())[0])
}

fn children(pid: Pid) -> Vec<i32> {
    let is_child = |child: &i32| {
        let status = fs::read_to_string(format!("/proc/{child}/status")).unwrap_or_default();
        status.contains(&format!("\nPPid:\t{pid}\n"))
    };
    let all = fs::read_dir("/proc").unwrap().flatten();
    all.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_child).collect()
}

#[track_caller]
fn assert_all_complete(workers: Vec<Process>) {
    for outcome in workers.into_iter().map(Process::finish) {
        assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    }
}

#[test]
fn the_api_server_accepts_the_manifests_and_their_parts_agree() {
    let Some(objects) = objects() else { return };
    let (service, launcher) = (&objects[0]["spec"], &objects[1]["spec"]["template"]);
    for (label, value) in service["selector"].as_object().unwrap() {
        assert_eq!(&launcher["metadata"]["labels"][label], value);
    }
    assert_eq!(service["ports"][0]["targetPort"], mpictl_common::trust::DEFAULT_PORT);
    assert_eq!(objects[2]["spec"]["completions"], objects[2]["spec"]["parallelism"]);
    for job in items(objects).filter(|object| object["kind"] == "Job") {
        assert_eq!(job["spec"]["template"]["spec"]["automountServiceAccountToken"], false);
    }
}

#[test]
fn the_exact_commands_compute_pi_and_every_pod_completes() {
    let sandbox = Sandbox::new();
    let Some(pods) = Pods::new(&sandbox) else { return };
    let workers = pods.start_workers();
    wait_until("a worker to miss the launcher", || workers[0].stderr().contains("trying again"));
    let outcome = pods.launcher.args().fold(pods.launcher(), Invocation::arg).finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    assert_mentions(&outcome.text(), &["pi is about 3.14159", "rank 2 of 3, on node pi-worker-2"]);
    assert_all_complete(workers);
    assert!(!pods.workers[0].volume("secret").join("key").exists());
}

#[test]
fn a_worker_offers_its_containers_limits() {
    let sandbox = Sandbox::new();
    let Some(pods) = Pods::new(&sandbox) else { return };
    for (options, shortfall) in
        [("-n 4", "needs 4 cores, with 3"), ("--mem-per-rank 2G", "of memory, with 3 GiB")]
    {
        let launcher = pods.launcher().words(options).arg("true").start();
        wait_until("the launcher to wait", || launcher.stderr().contains("0 of 3 workers ready"));
        let workers = pods.start_workers();
        assert_mentions(launcher.finish().refusal(125), &[shortfall]);
        assert_all_complete(workers);
    }
}

#[test]
fn process_1_reaps_orphans_and_stops_on_sigterm() {
    let sandbox = Sandbox::new();
    let Some(pods) = Pods::new(&sandbox) else { return };
    let workers = pods.start_workers();
    let mut launcher = pods.launcher().sh("echo $(id -u) $MPICTL_NODE; exec sleep 600").start();
    launcher.wait_for_output("10001 pi-worker-", 3);

    // As `kubectl exec` might leave one.
    let init = init(&workers[1]);
    sandbox.command(&format!("nsenter --target {init} --pid setsid --fork sleep 600")).succeed();
    let is_sleep = |pid: &i32| fs::read(format!("/proc/{pid}/comm")).unwrap() == b"sleep\n";
    let orphan = rig::wait_for("the orphan", || children(init).into_iter().find(is_sleep));
    kill(Pid::from_raw(orphan), Signal::SIGKILL).unwrap();
    wait_until("the orphan to be reaped", || !children(init).contains(&orphan));

    kill(init, Signal::SIGTERM).unwrap();
    let outcome = launcher.finish();
    assert_eq!(outcome.code, 125);
    assert_mentions(&outcome.stderr, &["node pi-worker-1", "its agent was stopped"]);
    assert_all_complete(workers);
}

#[test]
fn deleting_the_launcher_ends_the_job_and_the_workers() {
    let sandbox = Sandbox::new();
    let Some(pods) = Pods::new(&sandbox) else { return };
    let workers = pods.start_workers();
    let mut launcher = pods.launcher().sh(rig::HOLD).start();
    launcher.wait_for_output("ready", 3);
    kill(init(&launcher), Signal::SIGTERM).unwrap();
    assert_eq!(launcher.finish().code, 143);
    assert_all_complete(workers);
}

#[test]
fn a_secret_that_is_missing_or_mixed_is_named_and_a_lone_worker_gives_up() {
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let run = || {
        let settings = "--set kubernetes.secret=. --set coordinator.listen=127.0.0.1";
        client
            .run("--on kubernetes --set kubernetes.workers=1")
            .words(settings)
            .arg("true")
            .finish()
    };
    assert_mentions(run().refusal(2), &["./key", "mpictl token pair"]);
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for name in ["key", "token"] {
        let pair =
            client.mpictl("token pair --advertise").arg(port.local_addr().unwrap().to_string());
        let pair = pair.succeed();
        let value = pair.lines().find_map(|line| line.strip_prefix(&format!("{name}="))).unwrap();
        sandbox.write(name, format!("\u{feff}{value}\r\n"));
    }
    assert_mentions(run().refusal(2), &["its token was not made with its key"]);
    let agent = client.mpictl("agent --token-file token --give-up-after 1s").finish();
    assert_mentions(agent.refusal(125), &["gave up after 1s", "127.0.0.1"]);
}

#[test]
fn a_worker_lost_before_the_rest_have_joined_is_named_at_once() {
    let sandbox = Sandbox::new();
    let Some(pods) = Pods::new(&sandbox) else { return };
    let launcher = pods.launcher().arg("true").start();
    let worker = pods.workers[0].command(&pods.program).start();
    wait_until("the worker to join", || launcher.stderr().contains("1 of 3 workers ready"));
    kill(init(&worker), Signal::SIGTERM).unwrap();
    assert_mentions(launcher.finish().refusal(125), &["pi-worker-0", "before the other workers"]);
    assert_all_complete(vec![worker]);
}

#[test]
fn a_suspended_job_outlasts_its_agents_give_up_time() {
    let sandbox = Sandbox::new();
    let (client, address) = (sandbox.client(), rig::Cluster::free_address());
    for line in client.mpictl(&format!("token pair --advertise {address}")).succeed().lines() {
        let (name, value) = line.split_once('=').unwrap();
        sandbox.write(name, value);
    }
    let settings = format!(
        "--on kubernetes --set kubernetes.workers=1 --set kubernetes.secret=. \
         --set coordinator.listen={} --set coordinator.node-timeout=3s",
        address.ip()
    );
    let mut run = client.run(&settings).sh(&format!("echo ready; {}", rig::GATE)).start();
    let agent = client.mpictl("agent --token-file token --give-up-after 1s");
    wait_until("the launcher to wait", || run.stderr().contains("0 of 1 worker"));
    let agent = agent.start();
    run.wait_for_output("ready", 1);
    run.signal(Signal::SIGTSTP);
    // A dial that fails comes later than the agent's --give-up-after.
    wait_until("a dial to fail", || agent.stderr().contains("no answer within"));
    run.signal(Signal::SIGCONT);
    sandbox.write("go", "");
    assert_eq!(run.finish().code, 0);
    assert_all_complete(vec![agent]);
}
