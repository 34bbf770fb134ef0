//! Inputs that are named by a pattern, and text that is cut at line ends.

use super::shell;
use crate::rig::{Sandbox, assert_mentions, everywhere};

everywhere! {
    fn patterns_choose_the_files_of_each_kind_of_input(client) {
        shell(client.sandbox, "mkdir -p in/a in/b 'in/[x]'; cd in; echo 1 > a/1.txt; echo 22 > b/2.txt; echo no > b/3.csv
            echo no > a/.4.txt; echo literal > '[x]/f'; tar cf a.tar a/1.txt; tar cf b.tar b/2.txt");
        let options = "-n 2 --file in/*/*.csv --file in/{a,b}/?.txt#texts --archive in/*.tar#all --stage-in ALL=in/**/*.txt \
                       --stage-split PART=in/?/*.txt --stage-join PART --stage-in SAME=in/[x]/f";
        let script = "echo $(cat {PART} {SAME}; find 3.csv texts all -type f | sort; cd {ALL}; find . -type f | sort)";
        let rest = "literal 3.csv all/a/1.txt all/b/2.txt texts/1.txt texts/2.txt ./a/1.txt ./b/2.txt";
        assert_eq!(client.run(options).sh(script).finish().sorted_lines(), [format!("1 {rest}"), format!("22 {rest}")]);
    }

    fn a_cut_gives_each_rank_whole_lines_in_order(client) {
        let sandbox = client.sandbox;
        let text: String = (0..300_000).map(|line| format!("line {line}\r\n")).collect();
        sandbox.write("text", text.clone() + "no end");
        client.run("-n 3 --stage-split IN=text --stage-cut IN").sh("cp {IN}/text part$MPICTL_RANK").succeed();
        let parts = [0, 1, 2].map(|rank| sandbox.read(&format!("part{rank}")));
        assert!(parts.concat() == text + "no end");
        assert!(parts.iter().all(|part| part.starts_with("line ") && part.len().abs_diff(parts[0].len()) < 30));

        sandbox.write("short", "one line\n");
        let run = client.run("-n 2 --stage-split IN=short --stage-cut IN --stage-join IN");
        assert_eq!(run.sh("echo $MPICTL_RANK $(wc -c < {IN})").finish().sorted_lines(), ["0 9", "1 0"]);
    }
}

#[test]
fn a_pattern_or_a_cut_that_makes_no_sense_is_refused() {
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    shell(&sandbox, "seq 1000000 | gzip > text.gz");
    for (options, mention) in [
        ("--stage-in IN=*.txt", "*.txt: nothing matches it"),
        ("--file [a", "it is no pattern"),
        ("-n 2 --stage-split IN=text.gz --stage-cut IN", "text.gz: it is not plain text"),
    ] {
        let outcome = client.run(options).arg("true").finish();
        assert_mentions(client.assert_failed(&outcome, 125, "staging").message(), &[mention]);
    }
    client
        .mpictl("run --stage-in IN=text.gz --stage-cut IN true")
        .finish()
        .assert_refused(&["names no --stage-split"]);
}

#[test]
fn an_option_that_takes_only_a_path_refuses_a_uri() {
    let sandbox = Sandbox::new();
    for (words, mention) in [
        ("run --log-dir hdfs:///x true", "no URI"),
        ("run --result-file s3://b/x true", "no URI"),
        ("run --checkpoint-dir gs://b/x true", "a URI is a path on this host"),
        ("agent --state-dir hdfs:/x", "no URI"),
        ("mpiexec -outfile-pattern hdfs:///x true", "no URI"),
        ("mpiexec --output-filename hdfs:///x true", "no URI"),
        ("mpiexec -wdir hdfs:///x true", "no URI"),
    ] {
        sandbox.client().mpictl(words).finish().assert_refused(&[mention]);
    }
    assert_eq!(shell(&sandbox, "ls"), "");
}
