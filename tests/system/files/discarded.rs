//! The warning about files that are deleted with the job directory.

use crate::rig::{assert_mentions, everywhere};

everywhere! {
    fn files_that_nothing_stages_out_get_one_line(client) {
        std::fs::create_dir(client.sandbox.path("case")).unwrap();
        client.sandbox.write("case/input", "");
        for (options, script, named) in [
            ("--file case", "touch result.$MPICTL_RANK", "\"result."),
            ("--file case", "mkdir -p case/new; touch case/new/result", "\"case/new/result\""),
            ("", "touch $MPICTL_JOB_DIR/result", "\"result\""),
        ] {
            let outcome = client.run("-n 2").words(options).sh(script).finish();
            assert_eq!((outcome.code, outcome.stderr.lines().count()), (0, 1), "{}", outcome.stderr);
            assert_mentions(&outcome.stderr, &[named, "deleted", "--stage-out"]);
        }
    }

    fn inputs_results_and_files_that_the_job_removed_get_none(client) {
        client.sandbox.write("input", "");
        let script = "touch {out}/$MPICTL_RANK $MPICTL_RANK; rm $MPICTL_RANK; mkdir -p empty";
        client.run("-n 2 --file input --stage-out out=out").sh(script).succeed();
    }
}
