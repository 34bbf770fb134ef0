//! examples/kubernetes/pi.yaml and `token pair`: a launcher and workers that never use the API.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::namespace::{APP, Namespace};
use crate::rig::{self, Process, Sandbox, assert_mentions, wait_for, wait_until};

const MANIFEST: &str = "examples/kubernetes/pi.yaml";

/// Types the documented commands, after the edits that the manifest asks for and those of `edits`.
/// Returns the last command, which follows the launcher's log.
fn start(namespace: &Namespace<'_>, edits: &[(&str, &str)]) -> Process {
    let own = [
        ("registry.example.org/mpictl", APP),
        ("registry.example.org/pi", APP),
        ("limits: {cpu", "requests: {cpu: 10m}\n            limits: {cpu"),
    ];
    let edit = |text: String, (old, new): &(&str, &str)| {
        assert!(text.contains(old), "{old}");
        text.replace(old, new)
    };
    let manifest = own
        .iter()
        .chain(edits)
        .fold(include_str!("../../examples/kubernetes/pi.yaml").into(), edit);
    namespace.sandbox.write("pi.yaml", manifest);
    let docs = include_str!("../../docs/kubernetes.md").split("```");
    let typed =
        docs.filter_map(|block| block.strip_prefix("sh\n")).find(|block| block.contains(MANIFEST));
    namespace.shell(&typed.unwrap().replace(MANIFEST, "pi.yaml")).start()
}

fn with_args(args: &str) -> (&'static str, &str) {
    ("[/app/pi]", args)
}

/// Waits until the launcher has ended, and returns its exit code.
fn exit_code(namespace: &Namespace<'_>) -> i64 {
    wait_for("the launcher to end", || {
        let launcher = namespace.pods("role=launcher").pop()?;
        launcher["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"].as_i64()
    })
}

fn assert_workers_complete(namespace: &Namespace<'_>, count: usize) {
    let is_complete = |pod: &&Value| pod["status"]["phase"] == "Succeeded";
    wait_until("the workers to complete", || {
        namespace.pods("role=worker").iter().filter(is_complete).count() == count
    });
}

#[test]
fn the_documented_commands_compute_pi_and_every_pod_completes() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let log = start(&namespace, &[]).finish();
    assert_eq!(log.code, 0, "{}", log.stderr);
    assert_mentions(&log.text(), &["pi is about 3.14159", "rank 2 of 3, on node pi-worker-2"]);
    assert_eq!(exit_code(&namespace), 0);
    assert_workers_complete(&namespace, 3);
    for pod in namespace.pods("app=pi") {
        assert_eq!(pod["spec"]["automountServiceAccountToken"], false);
    }
}

#[test]
fn a_worker_offers_its_containers_limits() {
    for (args, shortfall) in [
        ("[-n, '4', /app/pi]", "needs 4 cores, with 3"),
        ("[--mem-per-rank, 2G, /app/pi]", "of memory, with 3 GiB"),
    ] {
        let sandbox = Sandbox::new();
        let Some(namespace) = Namespace::new(&sandbox) else { return };
        assert_mentions(&start(&namespace, &[with_args(args)]).finish().text(), &[shortfall]);
        assert_eq!(exit_code(&namespace), 125);
        assert_workers_complete(&namespace, 3);
    }
}

#[test]
fn process_1_reaps_orphans_and_a_deleted_worker_is_named() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let rank = "[sh, -c, 'echo $$(id -u) $MPICTL_NODE $$(ls /etc/mpictl/secret); exec sleep 600']";
    let mut log = start(&namespace, &[with_args(rank)]);
    log.wait_for_output("10001 pi-worker-", 3);
    assert_mentions(&log.stdout(), &["pi-worker-1 token\n"]);

    let worker = namespace.pod_name("role=worker,batch.kubernetes.io/job-completion-index=1");
    let in_worker =
        |script| namespace.kubectl(&format!("exec {worker} -c worker --")).sh(script).finish();
    let orphan = in_worker("sleep 600 >/dev/null 2>&1 & echo $!").success();
    let (kill, is_gone) = (format!("kill -9 {orphan}"), format!("test ! -e /proc/{orphan}"));
    in_worker(&kill).success();
    wait_until("the orphan to be reaped", || in_worker(&is_gone).code == 0);

    namespace.kubectl(&format!("delete pod {worker} --wait=false")).succeed();
    assert_mentions(&log.finish().text(), &["node pi-worker-1", "its agent was stopped"]);
    assert_eq!(exit_code(&namespace), 125);
}

#[test]
fn deleting_the_launcher_ends_the_job_and_the_workers() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    // The pod's log also has the launcher's progress, which says "ready".
    let mut log = start(&namespace, &[with_args("[sh, -c, 'echo holding; exec sleep 600']")]);
    log.wait_for_output("holding\n", 3);
    let states = "{.status.containerStatuses[0].state.terminated.exitCode}{'\\n'}";
    let watch = namespace.kubectl("get pod --selector role=launcher --watch");
    let mut watch = watch.arg(format!("--output=jsonpath={states}")).start();
    watch.wait_for_output("\n", 1);
    namespace.kubectl("delete job pi --wait=false").succeed();
    wait_until("the launcher's exit code", || watch.stdout().contains("143"));
    assert_workers_complete(&namespace, 3);
}

#[test]
fn a_worker_lost_before_the_rest_have_joined_is_named_at_once() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let mut log = start(
        &namespace,
        &[("parallelism: 3", "parallelism: 1"), ("completions: 3", "completions: 1")],
    );
    log.wait_for_output("1 of 3 workers ready", 1);
    namespace.kubectl("delete pod --selector role=worker --wait=false").succeed();
    assert_mentions(&log.finish().text(), &["pi-worker-0", "before the other workers"]);
    assert_eq!(exit_code(&namespace), 125);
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
    let agent = agent.finish();
    assert_eq!(agent.code, 0, "{}", agent.stderr);
}
