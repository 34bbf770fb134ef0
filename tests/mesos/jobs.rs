//! Whole jobs, on real Mesos and on the double alike.

use std::path::Path;

use nix::sys::signal::Signal;

use crate::master::on_both;
use crate::rig::regrowth::lose_a_node_and_grow_back;
use crate::rig::{HOLD, Library, assert_mentions, programs, wait_until};

on_both! {
    fn pi_runs_with_nothing_installed_on_the_agents(master) {
        let Some(pi) = programs::pi() else { return };
        master.sandbox.command("cp").arg(pi).arg("pi").succeed();
        let lines = master.assert_succeeded(&master.run("--set mesos.binary= -n 5 ./pi").finish());
        assert_eq!(lines.iter().filter(|line| line.contains(" of 5, on node localhost-")).count(), 5);
        assert_eq!(lines[0], "pi is about 3.1415926536");
    }

    fn a_spawn_gets_a_task_of_its_own(master) {
        let Some(program) = Library::Mpich5.program("dynamic") else { return };
        let outcome = master.run("-n 1").arg(program).arg("spawn=2").finish();
        let lines = master.assert_succeeded(&outcome);
        assert_eq!(lines.len(), 3, "{lines:?}");
        assert_eq!(lines[0], "1 parents, 3 together");
        assert_mentions(&lines[2], &["child 1 of 2, 3 together", "on localhost-2"]);
    }

    fn constraints_match_text_scalars_and_ranges(master) {
        let run = master.run("--constraint rack=r1,r2;level>=2.5;lanes:4;host=localhost");
        let outcome = run.sh("echo $MPICTL_SIZE $MPICTL_NODE").finish();
        assert_eq!(master.assert_succeeded(&outcome), ["1 localhost-1"]);
    }

    fn a_timeout_says_which_constraint_the_offers_failed(master) {
        let run = master.run("--constraint rack:r1;lanes:6 --nodes 2 --queue-timeout 3s true");
        let verdict = master.assert_failed(&run.finish(), 125, "unschedulable");
        assert_mentions(&verdict, &["0 of 2 nodes ready; 2 Mesos agents fail lanes:6"]);
    }

    fn a_failing_rank_ends_the_job_with_its_code(master) {
        let Some(program) = programs::mpich() else { return };
        let outcome = master.run("--nodes 2").arg(program).words("exit 1 7").finish();
        master.assert_failed(&outcome, 7, "rank_exit");
        outcome.ended().assert_blames(1, "exited with code 7");
        assert_mentions(&outcome.stderr, &["rank 1 of 2 gives up"]);
    }

    fn a_job_holds_only_what_it_needs_until_ctrl_c(master) {
        let mut run = master.run("-n 3 --ppn 2 --mem-per-rank 100M").sh(HOLD).start();
        run.wait_for_output("ready", 3);
        assert_eq!(master.tasks(), [(1, 164), (2, 264)]);
        assert_eq!(master.state()["frameworks"][0]["name"], "mpictl sh");
        wait_until("every offer to be answered", || master.holds_no_offer());
        let client = master.sandbox.client();
        let ranks = client.rank_pids(&client.running_job());
        run.signal(Signal::SIGINT);
        master.assert_failed(&run.finish(), 130, "killed");
        assert!(ranks.iter().all(|pid| !Path::new(&format!("/proc/{pid}")).exists()));
    }

    fn a_role_adds_its_reservation_to_what_is_unreserved(master) {
        let task = "--nodes 1 -n 5 --set mesos.rank-memory=100M";
        let unreserved = master.run(task).words("--dry-run true").finish();
        let lacked = "a task of 5 ranks needs 5 CPUs and 564 MiB, and the best offer had 4 CPUs and 1 GiB";
        assert_mentions(unreserved.refusal(0), &["the job would wait", lacked]);
        let outcome = master.run(task).words("--set mesos.role=hpc").sh("echo $MPICTL_NODE").finish();
        assert_eq!(master.assert_succeeded(&outcome), ["localhost-1"; 5]);
    }

    fn a_dry_run_shows_the_tasks_and_starts_none(master) {
        let table = master.run("--dry-run -n 6 touch ran").succeed();
        let words = table.split_whitespace().collect::<Vec<_>>().join(" ");
        assert_eq!(words, "HOST RANKS CPUS MEMORY localhost 4 4 832 MiB localhost 2 2 448 MiB");
        master.assert_empty();
    }

    fn a_restart_revives_offers_and_replaces_the_lost_task(master) {
        let stop_agent = "kill $(awk '/^PPid/ { print $2 }' /proc/$PPID/status); exec sleep 600";
        let script = format!("[ $MPICTL_ATTEMPT = 2 ] || {{ {stop_agent}; }}; echo $MPICTL_NODE");
        let outcome = master.run("--restarts 1").sh(&script).finish();
        assert_eq!((outcome.code, outcome.text().as_str()), (0, "localhost-2\n"), "{}", outcome.stderr);
        assert_mentions(&outcome.stderr, &["localhost-1 was lost: Mesos reports TASK_FINISHED"]);
        master.assert_empty();
    }

    fn an_elastic_job_starts_on_the_offers_that_there_are(master) {
        let outcome = master.run("--nodes 2:5 --ppn 4").sh("echo $MPICTL_SIZE").finish();
        assert_eq!(master.assert_succeeded(&outcome), ["8"; 8]);
    }

    fn a_job_goes_on_without_a_task_and_grows_into_another(master) {
        let agent = master.sandbox.path("agent");
        let note = format!("awk '/^PPid/ {{ print $2 }}' /proc/$PPID/status >{agent:?}");
        let first = format!("FIRST=[ $MPICTL_RANK != 0 ] || {note}");
        let run = master.run("--set coordinator.node-timeout=10s --env").arg(first);
        lose_a_node_and_grow_back(run, || {
            master.sandbox.command("kill").arg(master.sandbox.read("agent").trim()).succeed();
        });
        master.assert_empty();
    }

    fn a_task_that_fails_gives_mesos_reason(master) {
        let outcome = master.run("--set mesos.binary=/nowhere/mpictl true").finish();
        let verdict = master.assert_failed(&outcome, 125, "node_lost");
        assert_mentions(&verdict, &["localhost-1", "TASK_FAILED", "status 127", "check mesos.binary"]);
    }

    fn an_operators_teardown_is_the_verdict(master) {
        let mut run = master.run("--set coordinator.node-timeout=10m").sh(HOLD).start();
        run.wait_for_output("ready", 1);
        master.tear_down();
        assert_mentions(&master.assert_failed(&run.finish(), 125, "node_lost"), &["Mesos took", "removed"]);
    }
}
