//! Tests which files ranks find when they start.

use super::{files_in, shell};
use crate::rig::{Cluster, Library, Sandbox, assert_mentions, everywhere, programs};

everywhere! {
    fn files_and_a_relative_program_go_to_the_job_directory(client) {
        shell(client.sandbox, r#"mkdir -p bin 'a dir/empty'; echo one > 'a dir/f'; echo two > g
            : > nothing; ln -s g link; chmod 640 g
            echo '#!/bin/sh
            [ "$PWD" = "$MPICTL_JOB_DIR" ] && [ -d "a dir/empty" ] && [ ! -e g ] &&
            echo $0 $(cat "a dir/f" sub/h link nothing) $(stat -c %a sub/h)' > bin/go
            chmod +x bin/go"#);
        let run = client.run("-n 2 --file g#sub/h --file link --file nothing --file").arg("a dir/");
        assert_eq!(run.arg("bin/go").succeed(), "bin/go one two two 640\n".repeat(2));
        client.sandbox.assert_nothing_left();
    }

    fn a_staged_input_is_one_copy_for_a_node_and_leaves_ranks_where_they_were(client) {
        shell(client.sandbox, "mkdir -p set/d; echo a > set/d/a; echo b > set/_b; echo c > c.csv");
        let script = r#"[ "$1" = "x=$MPICTL_PATH_SET/d" ] && [ "$3" = "{OTHER}" ] &&
            echo $(cat "${MPICTL_PATH_SET}/d/a" {SET}/_b $2) ${2##*/} ${PWD##*/} $MPICTL_NODE $2"#;
        let run = client.run("-n 4 --stage-in SET=set --stage-in ONE=c.csv").sh(script);
        let mut lines = run.words("sh x={SET}/d {ONE} {OTHER}").finish().sorted_lines();
        assert_eq!(lines.iter().filter(|line| line.starts_with("a b c c.csv work ")).count(), 4);
        lines.dedup();
        assert_eq!(lines.len(), if client.run_options().is_empty() { 1 } else { 2 });
        client.sandbox.assert_nothing_left();
    }

    fn a_split_is_balanced_by_size_and_never_lowers_the_rank_count(client) {
        shell(client.sandbox, "mkdir -p in/_tmp in/sub; cd in; touch _SUCCESS .crc _tmp/x
            printf aaaaaa > a; printf bbb > b; printf cc > sub/c; printf d > d");
        let list = "cd {IN}; echo $MPICTL_RANK $(find . -type f | sort)";
        let dealt = client.run("-n 2 --stage-split IN=in").sh(list).finish();
        assert_eq!(dealt.sorted_lines(), ["0 ./a", "1 ./b ./d ./sub/c"]);

        let options = "--stage-split IN=in --stage-join IN --stage-in ALL=in --stage-join ALL";
        let show = "echo $MPICTL_RANK/$MPICTL_SIZE $(cat {ALL}) $(cat $MPICTL_PATH_IN)";
        let joined = |ranks| client.run(ranks).words(options).sh(show).finish().sorted_lines();
        assert_eq!(joined("-n 2"), ["0/2 aaaaaabbbdcc aaaaaa", "1/2 aaaaaabbbdcc bbbdcc"]);
        assert_eq!(joined("-n 5")[3..], ["3/5 aaaaaabbbdcc d", "4/5 aaaaaabbbdcc"]);
    }

    fn an_input_that_cannot_be_read_starts_nothing(client) {
        shell(client.sandbox, "mkdir d; mkfifo d/pipe; mkdir e; ln -s . e/loop");
        for (options, mentions) in [
            ("--file absent", ["absent", "No such file"]),
            ("--stage-split IN=/absent/dir", ["/absent/dir", "No such file"]),
            ("--stage-in IN=d", ["d/pipe", "neither"]),
            ("--stage-in IN=e", ["e/loop/loop", "symbolic links"]),
            ("--archive e/../d/..//../home", ["home", "use --file"]),
            ("--env HADOOP_CONF_DIR=none --stage-in IN=hdfs:///a", ["hdfs:///a", "HADOOP_CONF_DIR"]),
        ] {
            let run = client.run(options).env("HADOOP_CONF_DIR", "none");
            let outcome = run.words("echo started").finish();
            assert_mentions(client.assert_failed(&outcome, 125, "staging").message(), &mentions);
            assert_eq!(outcome.text(), "");
        }
    }
}

#[test]
fn options_that_make_no_sense_are_refused() {
    let sandbox = Sandbox::new();
    for (options, complaint) in [
        ("--stage-in data", "NAME=URI"),
        ("--stage-in a-b=x", "letters, digits"),
        ("--stage-in A=x --stage-out A=y", "names two paths"),
        ("--stage-in A=nosuch://host/a", "hdfs://"),
        ("--stage-in A=hdfs:///a/../b", "no . or .."),
        ("--stage-join A", "--stage-join A"),
        ("--file a/x --file b/x", "PATH#NAME"),
        ("--file x#../y", "job directory"),
        ("--archive x#/y", "job directory"),
        ("--detach --stage-out A=here", "HDFS"),
    ] {
        assert_mentions(
            sandbox.client().mpictl("run").words(options).arg("true").finish().refusal(2),
            &[complaint],
        );
    }
}

#[test]
fn a_program_from_above_is_shipped_and_wdir_is_within_the_job_directory() {
    let sandbox = Sandbox::new();
    shell(&sandbox, "mkdir d; echo found > d/f; cp /bin/cat ../home/show");
    let client = sandbox.client();
    assert_eq!(client.run("--file d ../home/show d/f").succeed(), "found\n");
    assert_eq!(client.run("--file d#e --wdir e cat f").succeed(), "found\n");
    client.assert_failed(&client.run("--file d ./absent").finish(), 127, "exec_failed");
}

#[test]
fn an_mpi_program_runs_on_agents_that_cannot_see_it() {
    let (sandbox, Some(program)) = (Sandbox::new(), programs::wordcount()) else { return };
    let Some(cluster) = Cluster::with_isolated_agents(&sandbox, 3) else { return };
    std::fs::copy(program, sandbox.path("count")).unwrap();
    shell(&sandbox, "mkdir in; echo to be > in/1; echo or not > in/2; echo to be > in/3");
    let admin = cluster.admin();
    admin.assert_failed(&admin.run("./count").finish(), 127, "exec_failed");
    let files = "--file count --stage-split IN=in --stage-join IN --stage-out OUT=out";
    let run = admin.run("--nodes 3 -n 4").words(files).words("./count {IN} {OUT}/words");
    assert_eq!(run.succeed(), "4 ranks found 4 different words\n");
    assert_eq!(sandbox.read("out/words"), "be\t2\nnot\t1\nor\t1\nto\t2\n");
    sandbox.assert_nothing_left();
}

#[test]
fn a_detached_job_keeps_its_files_while_it_waits_and_across_a_coordinator_restart() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    sandbox.write("data", "as submitted\n");
    let job = cluster.admin().detach("--queue-timeout 10m --file data", "cat data");
    sandbox.write("data", "changed\n");
    cluster.stop_coordinator(nix::sys::signal::Signal::SIGKILL);
    cluster.start_coordinator();
    cluster.add_agent("n1", "");
    cluster.admin().mpictl("wait").arg(&job).succeed();
    assert_eq!(cluster.admin().mpictl("logs").arg(&job).succeed(), "as submitted\n");
}

#[test]
fn a_world_spawned_on_a_new_node_gets_the_files_and_delays_the_results() {
    let Some(program) = Library::Mpich5.program("dynamic") else { return };
    let sandbox = Sandbox::new();
    std::fs::copy(program, sandbox.path("dynamic")).unwrap();
    sandbox.write("kid", "#!/bin/sh\ntouch $MPICTL_PATH_OUT/$MPICTL_NODE; exec ./dynamic \"$@\"");
    shell(&sandbox, "chmod +x kid");
    let run = sandbox.client().run("--local-agents 2 -n 1 --file kid --stage-out OUT=out");
    let output = run.words("./dynamic host=n2 program=./kid spawn=1").succeed();
    assert_mentions(&output, &["1 parents, 2 together"]);
    assert_eq!(files_in(&sandbox, "work/out"), ["n2"]);
    sandbox.assert_nothing_left();
}
