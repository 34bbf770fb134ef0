//! What a command of `mpictl exec` gets and gives, and who may run one.

use std::process::Stdio;

use mpictl_common::transport::Route;
use mpictl_common::trust::Credentials;
use mpictl_proto::v1::exec_client::ExecClient;
use mpictl_proto::v1::{self as pb, to_command};
use nix::sys::signal::Signal::{SIGINT, SIGKILL, SIGTERM};
use nix::unistd::Pid;

use super::start_job;
use crate::rig::{
    Cluster, GATE, HOLD, Sandbox, assert_mentions, everywhere, noise, parent, root, wait_until,
};

everywhere! {
    fn a_command_runs_beside_its_rank_and_leaves_the_job_alone(client) {
        client.sandbox.command("mkdir there").succeed();
        let script = format!("echo ready; {GATE}");
        let (run, job) = start_job(client, "--env GREETING=hello --wdir there", &script);
        let exec = |words: &str| client.mpictl(&format!("exec {job} {words}"));
        let rank = &client.status(&job)["ranks"][1];
        let (node, pid) = (rank["node"].as_str().unwrap(), &rank["pid"]);

        let facts = "echo $GREETING $MPICTL_RANK $MPICTL_NODE ${PWD##*/} {pid}:{pid} $(ulimit -n)";
        assert_eq!(exec("--rank 1").sh(facts).succeed(), format!("hello 1 {node} there {pid}:{pid} 1024\n"));
        let ways_to_pmi = "env | grep -E '^PMIX?_'; ls /proc/$$/fd; true";
        assert_eq!(exec("--").sh(ways_to_pmi).succeed(), "0\n1\n2\n");

        let bytes = noise(3 << 20);
        let copied = exec("").sh("cat; echo aside >&2; exit 3").input(&bytes).finish();
        assert_eq!((copied.code, copied.stderr.as_str()), (3, "aside\n"));
        assert!(copied.stdout == bytes);
        assert_eq!(exec("").sh("kill -SEGV $$").finish().code, 139);
        assert_mentions(exec("no-such-program").finish().refusal(127), &["no-such-program"]);
        assert_mentions(exec("/dev/null").finish().refusal(126), &["Permission denied"]);
        assert_mentions(exec("--rank 2 true").finish().refusal(125), &["no running rank 2"]);

        let nodes = client.status(&job)["nodes"].as_array().unwrap().clone();
        let lines = nodes.iter().zip(0..).map(|(it, rank)| format!("[{}] {rank}", it["name"].as_str().unwrap()));
        let labelled = exec("--all").sh("printf $MPICTL_RANK").finish();
        assert_eq!(labelled.sorted_lines(), lines.collect::<Vec<_>>());
        let failed = exec("--all").sh("exit $((MPICTL_RANK + 4))").finish();
        assert_mentions(failed.refusal(4), &["exited with code 4"]);

        // This one is still running when the ranks finish.
        let mut last = exec("").sh(HOLD).start();
        last.wait_for_output("ready", 1);
        client.sandbox.write("there/go", "");
        let last = last.finish();
        assert_eq!(last.code, 137);
        assert_mentions(&last.stderr, &["killed with the job"]);
        assert_eq!(run.finish().success(), "ready\nready\n");
        client.sandbox.assert_nothing_left();
    }
}

#[test]
fn a_command_gets_signals_and_ends_with_its_client() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let admin = cluster.admin();
    let job = admin.detach("", HOLD);
    let exec = |script: &str| admin.mpictl("exec").arg(&job).sh(script);

    let mut interrupted =
        exec("trap 'exit 9' INT; echo ready; while :; do sleep 0.05; done").start();
    interrupted.wait_for_output("ready", 1);
    interrupted.signal(SIGINT);
    assert_eq!(interrupted.finish().code, 9);

    // The input is never read, and the child has left the session and ignores the hang-up.
    let stubborn = "trap '' HUP; setsid sleep 600 & echo $!; exec sleep 600";
    let clients = [SIGKILL, SIGTERM].map(|signal| {
        let mut client = exec(stubborn).input(noise(3 << 20)).start();
        client.wait_for_output("\n", 1);
        let child = Pid::from_raw(client.stdout().trim().parse().unwrap());
        client.signal(signal);
        assert_eq!(client.finish().code, 128 + signal as i32);
        child
    });
    wait_until("the commands' children to be gone", || {
        clients.iter().all(|it| parent(*it).is_none())
    });

    let mut flood = exec("yes").stdout(Stdio::piped()).start();
    drop(flood.take_stdout());
    assert_eq!(flood.finish().code, 141);
    assert_eq!(admin.status(&job)["state"], "RUNNING");
    admin.mpictl("kill").arg(&job).succeed();
    assert_mentions(exec("true").finish().refusal(125), &["is KILLED"]);
    sandbox.assert_nothing_left();
}

#[test]
fn only_the_owner_may_and_each_try_is_audited() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    let owner = cluster.user("nobody");
    let job = owner.detach("", HOLD);
    owner.wait_for_state(&job, "RUNNING");
    assert_eq!(owner.mpictl(&format!("exec {job} id -un")).succeed(), "nobody\n");

    let (other, admin) = (cluster.user("daemon"), cluster.admin());
    for client in [&other, &admin] {
        for words in [
            format!("exec {job} touch ran"),
            format!("exec {job} --all touch ran"),
            format!("attach {job}"),
        ] {
            assert_mentions(client.mpictl(&words).finish().refusal(125), &["belongs to nobody"]);
        }
    }
    assert_mentions(other.mpictl("detach").arg(&job).finish().refusal(1), &["belongs to nobody"]);

    // No command takes a node's certificate, so the test makes the call itself.
    let node = Credentials::load(&cluster.agent_dir("n1").join("credentials.toml")).unwrap();
    let argv = vec!["touch".into(), "ran".into()];
    let start = to_command::Message::Start(pb::StartCommand {
        job: job.clone(),
        argv,
        ..Default::default()
    });
    let refusal = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let transport = Route::Tls(node.into()).connect().await.unwrap().transport;
        let request = tokio_stream::once(pb::ToCommand { message: Some(start) });
        ExecClient::new(transport).run(request).await.unwrap_err()
    });
    assert_eq!(refusal.code(), tonic::Code::PermissionDenied);
    assert!(!sandbox.path("ran").exists());

    // The call that carries a job's input is refused too, whatever client the caller claims to be.
    let admin = Credentials::load(&cluster.admin_profile()).unwrap();
    let open = pb::from_terminal::Message::Open(job.clone());
    let refusal = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let transport = Route::Tls(admin.into()).connect().await.unwrap().transport;
        let request = tokio_stream::once(pb::FromTerminal { message: Some(open) });
        pb::streams_client::StreamsClient::new(transport).terminal(request).await.unwrap_err()
    });
    assert_eq!(refusal.code(), tonic::Code::PermissionDenied);

    let audit = std::fs::read_to_string(sandbox.root().join("coordinator/audit.log")).unwrap();
    let entries =
        audit.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let who = |action: &str, object: &str| -> Vec<String> {
        let matching = entries
            .clone()
            .filter(|it| it["action"] == action && it["object"].as_str().unwrap().contains(object));
        matching.map(|it| it["who"].as_str().unwrap().to_owned()).collect()
    };
    assert_eq!(who("exec", &format!("{job} beside rank 0 on n1")), ["user nobody"]);
    assert_eq!(
        who("refused", "Exec/Run"),
        ["user daemon", "user daemon", "admin root", "admin root", "node n1"]
    );
    owner.mpictl("kill").arg(&job).succeed();
}
