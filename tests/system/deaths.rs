//! `--on-rank-failure continue`: jobs that go on without dead ranks and lost nodes.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::rig::busy_job::assert_no_line_lost;
use crate::rig::programs::pmi_client;
use crate::rig::{
    Client, Cluster, GATE, Library, Outcome, Process, Sandbox, Testbed, assert_mentions,
    everywhere, parent, wait_until,
};

const CONTINUE: &str = "--on-rank-failure continue";

fn start(client: &Client, options: &str, steps: &str) -> Process {
    client.run(CONTINUE).words(options).arg(pmi_client()).words(steps).start()
}

/// Lists the ranks of world 0 that a status shows as dead.
fn dead(status: &Value) -> Vec<u64> {
    let ranks = status["ranks"].as_array().unwrap().iter();
    ranks
        .filter(|it| it["died"] == true && it["world"] == 0)
        .map(|it| it["rank"].as_u64().unwrap())
        .collect()
}

/// Returns the sorted lines of a job that has finished well, whatever notices it had.
#[track_caller]
fn lines(outcome: &Outcome) -> Vec<String> {
    let mut lines: Vec<_> = outcome.finished().lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

fn wait_for_notice(run: &Process, text: &str) {
    wait_until(text, || run.stderr().contains(text));
}

everywhere! {
    fn barriers_end_without_the_dead_and_the_survivors_are_told(client) {
        // On two nodes, the second has no rank left.
        let steps = "init catch barrier dead barrier 1:raise=9 3:exit=3 4:exit=0 5:raise=15 \
                     barrier caught dead barrier finalize";
        let outcome = start(client, "-n 6", steps).finish();
        let told = ["0: dead [1,3,4,5]", "0: dead []", "1: dead []", "2: dead [1,3,4,5]"];
        assert_eq!(lines(&outcome)[..4], told);
        assert_eq!((outcome.code, dead(&outcome.ended().0)), (0, vec![1, 3, 4, 5]));
        assert_mentions(&outcome.stderr, &["rank 1 on node", "SIGKILL; going on without it", "code 3; going"]);
        client.sandbox.assert_nothing_left();
    }

    fn the_death_that_leaves_too_few_ranks_ends_the_job(client) {
        let steps = "init barrier 0:raise=9 barrier 3:exit=7 barrier pause";
        let outcome = start(client, "-n 4 --min-ranks 3", steps).finish();
        let ended = client.assert_failed(&outcome, 7, "rank_exit");
        assert_mentions(ended.message(), &["rank 3", "leaves 2 ranks, and --min-ranks is 3"]);
        assert_eq!(dead(&ended.0), [0, 3]);
        let all_die = client.run(CONTINUE).words("-n 2 false").finish();
        assert_mentions(client.assert_failed(&all_die, 1, "rank_exit").message(), &["leaves no rank"]);
    }

    fn an_abort_ends_the_job_and_a_survivor_decides_its_code(client) {
        let aborted = start(client, "-n 3", "init 0:raise=9 barrier 2:abort=5 pause").finish();
        client.assert_failed(&aborted, 5, "abort");
        let failed = start(client, "-n 3", "init 0:raise=9 barrier finalize 2:exit=6").finish();
        assert_eq!(dead(&client.assert_failed(&failed, 6, "rank_exit").0), [0]);
    }

    fn pmix_ranks_get_an_event_for_each_death_and_each_others_events(client) {
        let Some(program) = Library::SystemPmix.program("pmix_events") else { return };
        let outcome = client.run(CONTINUE).words("-n 5").arg(&program).finish();
        let heard = ["done, of 5", "rank 0 says 42", "status -200 for rank 2", "status -402 for rank 1"];
        let expected = [0, 3, 4].map(|rank| heard.map(|text| format!("{rank}: {text}")));
        assert_eq!(lines(&outcome), expected.concat());

        let early = client.run(CONTINUE).words("-n 4").arg(&program).arg("early").finish();
        assert_mentions(client.assert_failed(&early, 3, "rank_exit").message(), &["never reached MPI_Init"]);
    }
}

#[test]
fn sigusr1_reaches_a_program_under_a_script_and_kills_nobody() {
    let sandbox = Sandbox::new();
    let script = r#"[ $MPICTL_RANK = 2 ] && steps= || steps='catch barrier 1:raise=9 caught'
        "$0" init ${steps:-barrier} barrier dead finalize || exit"#;
    let run = sandbox.client().mpictl("mpiexec -disable-auto-cleanup -n 3");
    let outcome = run.sh(script).arg(pmi_client()).finish();
    assert_eq!(lines(&outcome), ["0: dead [1]", "2: dead [1]"]);
}

#[test]
fn a_dead_rank_leaves_no_process_and_is_shown_in_status() {
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let script =
        format!("[ $MPICTL_RANK = 0 ] || {{ sleep 600 & echo $! >child; exit 3; }}; {GATE}");
    let run = client.run(CONTINUE).words("-n 2").sh(&script).start();
    wait_for_notice(&run, "going on without it");
    let child = format!("/proc/{}", sandbox.read("child").trim());
    wait_until("the dead rank's child to go", || !fs::exists(&child).unwrap());
    let shown = client.mpictl("status").arg(client.running_job()).succeed();
    assert_mentions(&shown, &["Died     rank 1 on "]);
    sandbox.write("go", "");
    assert_eq!(run.finish().code, 0);
}

#[test]
fn a_rank_that_runs_out_of_memory_is_one_more_death() {
    let sandbox = Sandbox::new();
    let script = "[ $MPICTL_RANK = 0 ] || { tail /dev/zero; sleep 600; }";
    let run = sandbox.client().run(CONTINUE).words("-n 2 --mem-per-rank 32M");
    let outcome = run.sh(script).finish();
    assert_eq!((outcome.code, dead(&outcome.ended().0)), (0, vec![1]));
    assert_mentions(&outcome.stderr, &["out of memory", "going on without it"]);
}

#[test]
fn a_replacement_gets_the_cores_and_the_gpu_of_the_dead_rank() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    cluster.add_agent("n1", "--gpus 2");
    let client = pmi_client().display();
    sandbox.write("child", format!("echo GPU $CUDA_VISIBLE_DEVICES; {client} init finalize"));
    let steps = "init 1:raise=9 barrier spawn=1,sh,child finalize";
    let outcome =
        start(&cluster.admin(), "-n 2 --cpus-per-rank 2 --gpus-per-rank 1", steps).finish();
    assert_eq!(outcome.finished(), "GPU 1\n");
}

#[test]
fn the_ranks_of_a_node_that_is_cut_off_are_gone_before_the_others_are_told() {
    let sandbox = Sandbox::new();
    let Some(bed) = Testbed::in_namespaces(&sandbox, 2, "--node-timeout 4s") else { return };
    let user = bed.user();
    let mut run =
        start(&user, "--nodes 2 -n 3", "init catch barrier say=ready caught dead barrier finalize");
    run.wait_for_output("ready", 3);
    let lost = user.rank_pids(&user.running_job());
    bed.cut(1);
    run.wait_for_output("2: dead [0,1]", 1);
    assert!(lost[..2].iter().all(|pid| kill(*pid, None).is_err()));
    let outcome = run.finish();
    assert_eq!((outcome.code, dead(&outcome.ended().0)), (0, vec![0, 1]));
    assert_mentions(&outcome.stderr, &["node n1 was lost", "going on without ranks 0-1"]);
    bed.reconnect(1);
    bed.wait_for_node(1, "INITIALIZED");
    bed.assert_clean();
}

#[test]
fn deaths_outlast_a_restart_of_the_coordinator_and_results_lack_only_a_lost_node() {
    let sandbox = Sandbox::new();
    let mut bed = Testbed::on_loopback(&sandbox, 3, "");
    let user = bed.user();
    sandbox.write("input", "data\n");
    let (halt, input) = (sandbox.path("halt"), sandbox.path("input"));
    let (halt, input) = (halt.display(), input.display());
    let steps = format!("init barrier 3:raise=9 outlive={halt} copy={input},{{OUT}} dead finalize");
    let mut run = start(&user, "--nodes 3 --ppn 2 --stage-out OUT=out", &steps);
    wait_for_notice(&run, "going on without it");
    run.wait_for_output("1 0 0 ", 1);
    let job = user.running_job();
    user.wait_for_state(&job, "RUNNING");
    kill(bed.shepherd_of(user.rank_pids(&job)[0]), Signal::SIGKILL).unwrap();
    wait_until("three deaths", || dead(&user.status(&job)) == [0, 1, 3]);

    bed.cluster.stop_coordinator(Signal::SIGKILL);
    bed.cluster.start_coordinator();
    sandbox.write("halt", "");
    let outcome = run.finish();
    let text = outcome.finished();
    let (told, numbered): (Vec<_>, Vec<_>) = text.lines().partition(|line| line.contains(": dead"));
    assert_no_line_lost(&numbered.join("\n"), 1, 3);
    assert!(told.len() == 3 && told.iter().all(|line| line.ends_with("[0,1,3]")), "{told:?}");
    assert_eq!(dead(&outcome.ended().0), [0, 1, 3]);
    assert_eq!(outcome.stderr.matches("going on without").count(), 2, "{}", outcome.stderr);
    let results = (0..6).filter(|rank| sandbox.path(&format!("out/{rank}")).exists());
    assert_eq!(results.collect::<Vec<_>>(), [2, 4, 5]);
    bed.assert_clean();
}

/// Waits until the example has had this many communicators of three ranks. Returns the last one's pids and nodes.
fn ranks_of_example(run: &mut Process, communicators: usize) -> Vec<(Pid, String)> {
    run.wait_for_output(" of 3 has pid ", communicators * 3);
    let text = run.stdout();
    let mut lines: Vec<_> = text.lines().rev().take(3).collect();
    lines.sort_unstable();
    let rank = |line: &str| {
        let words: Vec<_> = line.split(' ').collect();
        (Pid::from_raw(words[6].parse().unwrap()), words[9].to_owned())
    };
    lines.into_iter().map(rank).collect()
}

#[test]
fn the_example_outlives_a_kill_an_exit_and_a_node_under_open_mpi_5() {
    let Some(program) = Library::OpenMpi5.compile("examples/shrink.c") else { return };
    let sandbox = Sandbox::new();
    let run = sandbox.client().run(CONTINUE).words("--local-agents 3");
    let mut run = run.arg(program).arg("hurry").start();
    kill(ranks_of_example(&mut run, 1)[1].0, Signal::SIGKILL).unwrap();
    kill(ranks_of_example(&mut run, 2)[0].0, Signal::SIGUSR2).unwrap();
    let (last_of_world_0, node) = ranks_of_example(&mut run, 3).remove(0);
    assert_eq!(node, "n3");
    kill(parent(parent(last_of_world_0).unwrap()).unwrap(), Signal::SIGKILL).unwrap();
    assert!(ranks_of_example(&mut run, 4).iter().all(|(_, node)| node != "n3"));
    sandbox.write("hurry", "");

    let outcome = run.finish();
    assert_mentions(&outcome.finished(), &["the sum is 333333833333500000, from 3 ranks"]);
    assert_mentions(&outcome.stderr, &["SIGKILL; going", "code 3; going", "node n3 was lost"]);
    assert_eq!(dead(&outcome.ended().0), [0, 1, 2]);
    sandbox.assert_no_process_left();
}

#[test]
fn with_ft_ulfm_shrinks_on_one_machine() {
    let Some(program) = Library::OpenMpi5.compile("examples/shrink.c") else { return };
    let sandbox = Sandbox::new();
    let run = sandbox.client().mpictl("mpiexec --with-ft ulfm --oversubscribe -n 3");
    let mut run = run.arg(program).arg("hurry").start();
    kill(ranks_of_example(&mut run, 1)[0].0, Signal::SIGKILL).unwrap();
    ranks_of_example(&mut run, 2);
    sandbox.write("hurry", "");
    assert_mentions(&run.finish().finished(), &["the sum is 333333833333500000, from 3 ranks"]);
    sandbox.assert_nothing_left();
}

#[test]
fn the_last_rank_of_a_spawned_world_may_die_after_another_has_finished() {
    let sandbox = Sandbox::new();
    let client = pmi_client().display();
    let steps =
        format!("init spawn=2,{client},init,barrier,0:finalize,1:await=go,1:raise=9 raise=9");
    let run = start(&sandbox.client(), "-n 1", &steps);
    wait_for_notice(&run, "going on without it");
    let job = sandbox.client().running_job();
    wait_until("rank 1.0 to finish", || {
        sandbox.client().status(&job)["ranks"][1]["state"] == "FINISHED"
    });
    sandbox.write("go", "");
    assert_eq!(run.finish().code, 0);
}

#[test]
fn survivors_that_wait_for_a_lost_node_have_not_stalled() {
    let sandbox = Sandbox::new();
    let bed = Testbed::on_loopback(&sandbox, 2, "--node-timeout 16s");
    let user = bed.user();
    let script =
        "trap 'echo told; exit' USR1; echo ready; while :; do [ -e go ] || echo; sleep 0.1; done";
    let mut run = user.run(CONTINUE).words("--nodes 2 --stall-timeout 10s").sh(script).start();
    run.wait_for_output("ready", 2);
    user.running_job();
    bed.signal_agent(2, Signal::SIGSTOP);
    bed.wait_for_node(2, "SUSPECT");
    sandbox.write("go", "");
    let outcome = run.finish();
    bed.signal_agent(2, Signal::SIGCONT);
    assert_mentions(&outcome.finished(), &["told"]);
}
