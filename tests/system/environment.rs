//! What a rank starts with: arguments, variables, directory, descriptors, signals and limits.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::rig::programs::pmi_client;
use crate::rig::{Sandbox, assert_mentions, everywhere};

everywhere! {
    fn arguments_and_variables_are_bytes_and_meet_no_shell(client) {
        let awkward: [&[u8]; 8] =
            [b"", b"a  b", b"$HOME;*'\"\\", b"x=\n=y", b"\xff\xfe", b":", b"--", b"--help"];
        let words = awkward.map(OsStr::from_bytes);
        let run = client.run("-n 2").sh(r#"[ $MPICTL_RANK = 0 ] || printf '<%s>' "$@""#).arg("sh");
        let outcome = words.iter().fold(run, |run, word| run.arg(word)).words("-n 5").finish();
        let expected = awkward.map(|word| [b"<", word, b">"].concat()).concat();
        assert_eq!(outcome.stdout, [&*expected, b"<-n><5>"].concat());

        let run = client.run("-n 2 --env").arg(OsStr::from_bytes(b"GIVEN=a=b\n\xff"));
        let run = run.env("INHERITED", OsStr::from_bytes(b"\xfe c")).env("GIVEN", "overridden");
        let outcome = run.sh("[ $MPICTL_RANK = 0 ] || printenv GIVEN INHERITED").finish();
        assert_eq!(outcome.stdout, b"a=b\n\xff\n\xfe c\n");
    }

    fn each_rank_is_told_who_and_where_it_is(client) {
        let script = "echo $MPICTL_RANK $MPICTL_SIZE $MPICTL_JOB $MPICTL_ATTEMPT $MPICTL_WORLD \
                      $MPICTL_NODE $MPICTL_LOCAL_RANK $PMI_RANK $PMI_SIZE $$";
        let outcome = client.run("-n 4").sh(script).finish();
        let ended = outcome.ended();
        let job = ended.0["id"].as_str().unwrap();
        let expected = (0..4).map(|rank| {
            let (node, pid) = (ended.rank(rank)["node"].as_str().unwrap(), &ended.rank(rank)["pid"]);
            let local = (0..rank).filter(|other| ended.rank(*other)["node"] == node).count();
            format!("{rank} 4 {job} 1 0 {node} {local} {rank} 4 {pid}")
        });
        assert_eq!(outcome.sorted_lines(), expected.collect::<Vec<_>>());
    }

    fn ranks_start_in_the_submitters_directory_or_the_given_one(client) {
        let inner = client.sandbox.path("inner");
        std::fs::create_dir(&inner).unwrap();
        for (options, expected) in [("", inner.parent().unwrap()), ("--wdir inner", &inner)] {
            let printed = client.run(options).words("-n 2 pwd -P").succeed();
            assert_eq!(printed, format!("{}\n", expected.display()).repeat(2));
        }
    }

    fn no_descriptor_signal_mask_or_raised_limit_leaks(client) {
        let careless = ["bash", "-c", r#"exec "$@" 57</dev/null"#, "bash"];
        let script = "[ $MPICTL_RANK = 3 ] || exit 0; echo $PMI_FD; ls /proc/$$/fd; :";
        let printed = client.run("-n 4").sh(script).under(&careless).succeed();
        let (pmi, open) = printed.split_once('\n').unwrap();
        assert_eq!(open.lines().collect::<BTreeSet<_>>(), BTreeSet::from(["0", "1", "2", pmi]));

        let run = client.run("-n 2 grep -E ^Sig(Blk|Ign) /proc/self/status");
        let masks = run.under(&["env", "--block-signal=ALRM"]).succeed();
        assert_eq!(masks, "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n".repeat(2));

        assert_eq!(client.run("-n 2").sh("ulimit -Sn").succeed(), "1024\n1024\n");
    }

    fn an_outer_launchers_variables_and_secrets_are_held_back(client) {
        let stale = ["PMI_SPAWNED", "PMI_ID", "PMIX_NAMESPACE", "MPICTL_TOKEN", "MPICTL_RANK"];
        let run = stale.iter().fold(client.run("env"), |run, name| run.env(name, "stale"));
        let printed = run.env("ORDINARY", "kept").succeed();
        assert_mentions(&printed, &["ORDINARY=kept\n", "MPICTL_RANK=0\n"]);
        assert!(!printed.contains("stale") && !printed.contains("MPICTL_PROFILE"), "{printed}");

        let bare = client.run("--no-inherit-env --env GIVEN=1 /usr/bin/env").env("ORDINARY", "kept");
        let printed = bare.succeed();
        assert!(printed.contains("GIVEN=1\n") && !printed.contains("ORDINARY"), "{printed}");
    }
}

#[test]
fn a_thousand_ranks_start_under_a_soft_limit_of_1024_descriptors() {
    let sandbox = Sandbox::new();
    // That is the sandbox's limit. The barrier keeps them all alive at once.
    let run = sandbox.client().run("-n 1000").sh(r#"ulimit -Sn; exec "$0" init barrier finalize"#);
    let outcome = run.arg(pmi_client()).finish();
    // On a busy machine this start lasts long enough for progress to be reported on stderr.
    assert_eq!((outcome.code, outcome.text()), (0, "1024\n".repeat(1000)), "{}", outcome.stderr);
    sandbox.assert_nothing_left();
}

#[test]
fn too_low_a_hard_limit_on_descriptors_is_explained() {
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let outcome = client.run("-n 200 sleep 600").under(&["prlimit", "--nofile=128"]).finish();
    assert_mentions(client.assert_failed(&outcome, 125, "internal").message(), &["128"]);
}

#[test]
fn a_rank_may_launch_a_job_of_its_own() {
    let sandbox = Sandbox::new();
    let outer = sandbox.client().run("").arg(env!("CARGO_BIN_EXE_mpictl")).words("run -n 3");
    let printed = outer.arg(pmi_client()).words("init exchange=10 2:say=third finalize").succeed();
    assert_eq!(printed, "third\n");
    sandbox.assert_nothing_left();
}
