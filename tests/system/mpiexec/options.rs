//! mpiexec's options other than those for placement: the table, files of options, MCA parameters,
//! dialects, time limits and output.

use std::fs;
use std::os::unix::fs::symlink;

use super::{nodes_of_ranks, require_program, script};
use crate::rig::{HOLD, Invocation, Library, Sandbox, assert_mentions, skip};

fn mpiexec<'a>(sandbox: &'a Sandbox, words: &str) -> Invocation<'a> {
    sandbox.client().mpictl("mpiexec").words(words)
}

/// Checks that mpiexec knows each option that starts a line of a launcher's help.
#[track_caller]
fn assert_has_rows(help: &str, at_least: usize) {
    let is_option = |word: &&str| {
        word.starts_with('-') && word.trim_start_matches('-').starts_with(char::is_alphabetic)
    };
    // Descriptions are indented further than options, or stand in the second column of a table.
    let starts = help.lines().filter(|line| !line.starts_with("      ")).map(|line| {
        let line = line.trim_start().trim_start_matches("| ");
        line.split("  ").next().unwrap().split([' ', '|', '/', '"']).filter(|it| !it.is_empty())
    });
    let options: Vec<_> = starts.flat_map(|words| words.take_while(is_option)).collect();
    // A table breaks a long name after a dash.
    let options: Vec<_> = options.into_iter().filter(|name| !name.ends_with('-')).collect();
    assert!(options.len() >= at_least, "{options:?}");
    let sandbox = Sandbox::new();
    let is_unknown = |option: &&str| {
        mpiexec(&sandbox, option).finish().stderr.contains("this mpiexec has no such option")
    };
    assert_eq!(options.into_iter().filter(is_unknown).collect::<Vec<_>>(), [""; 0]);
}

/// Returns a file of a library from conda-forge, or skips the test.
#[track_caller]
fn installed(library: Library, file: &str) -> Option<std::path::PathBuf> {
    let path = library.prefix().map(|prefix| prefix.join(file)).filter(|path| path.exists());
    if path.is_none() {
        skip(&format!("it needs {library:?}, which scripts/install-mpi installs"));
    }
    path
}

#[test]
fn every_option_of_hydra_4_has_a_row() {
    let Some(()) = require_program("mpiexec.mpich") else { return };
    assert_has_rows(&Sandbox::new().command("mpiexec.mpich -help").finish().text(), 40);
}

#[test]
fn every_option_of_hydra_5_has_a_row() {
    let Some(launcher) = installed(Library::Mpich5, "bin/mpiexec") else { return };
    assert_has_rows(&Sandbox::new().command("").arg(launcher).arg("-help").finish().text(), 40);
}

#[test]
fn every_option_of_open_mpi_4_has_a_row() {
    let Some(()) = require_program("mpirun.openmpi") else { return };
    let sandbox = Sandbox::new();
    let help = sandbox.command("mpirun.openmpi --allow-run-as-root --help all").finish();
    assert_has_rows(&help.text(), 150);
}

/// Its `mpirun --help` lists no option, so this reads the help of the launcher that it runs.
#[test]
fn every_option_of_open_mpi_5_has_a_row() {
    let Some(file) = installed(Library::OpenMpi5, "share/prte/help-prterun.txt") else { return };
    let help = fs::read_to_string(file).unwrap();
    let rows: Vec<_> = help.lines().filter(|line| line.starts_with("| \"-")).collect();
    assert_has_rows(&rows.join("\n"), 80);
}

#[test]
fn one_refusal_lists_every_bad_option_with_its_remedy() {
    let sandbox = Sandbox::new();
    sandbox.write("programs", "-n 1 true\n\n-n none -enable-x true\n");
    let line =
        "--xterm 0 --colour red -n 2 --stdin all --max-restarts 2 touch ran : --app programs";
    let outcome = mpiexec(&sandbox, line).finish();
    let expected = [
        ["--xterm", "xterm -e"],
        ["--colour", "-help"],
        ["--stdin", "\"all\""],
        ["--max-restarts", "--restarts"],
        ["programs:3: -n", "\"none\""],
        ["programs:3: -enable-x", "DISPLAY"],
    ];
    let lines: Vec<_> = outcome.stderr.lines().collect();
    assert_eq!((outcome.code, lines.len()), (2, expected.len()), "{lines:#?}");
    lines.iter().zip(expected).for_each(|(line, parts)| assert_mentions(line, &parts));
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn a_programs_own_setting_wins_over_anothers() {
    let sandbox = Sandbox::new();
    script(&sandbox, "show", "echo $MPICTL_RANK $A $B $OMPI_MCA_p $OMPI_MCA_q");
    let line = "-n 1 -x A=1 -x B --mca p 1 --gmca q 1 ./show : -n 1 -x A=2 -x B=2 --mca p 2 ./show \
                : -n 1 ./show";
    let lines = mpiexec(&sandbox, line).env("B", "outer").finish().sorted_lines();
    assert_eq!(lines, ["0 1 outer 1 1", "1 2 2 2 1", "2 2 2 2 1"]);
}

#[test]
fn variables_are_set_removed_and_extended() {
    let sandbox = Sandbox::new();
    let line = "-n 1 -genvnone -x T_* --unset-env T_B --set-env A=1 --append-env A[,] 2 \
                --prepend-env T_A 0 --prefix /p --pmixmca x 1 --prtemca plm_ssh_agent none \
                --mca mca_base_env_list C=3;D";
    let run = mpiexec(&sandbox, line).env("T_A", "a").env("T_B", "b").env("D", "4");
    let printed = run.sh("echo $T_A $T_B $A $PATH $LD_LIBRARY_PATH $PMIX_MCA_x $C $D").succeed();
    assert!(printed.starts_with("0:a 1,2 /p/bin:/"), "{printed}");
    assert!(printed.ends_with(" /p/lib 1 3 4\n"), "{printed}");
}

#[test]
fn files_of_options_read_the_same_however_they_were_saved() {
    let sandbox = Sandbox::new();
    script(&sandbox, "show", "echo \"$MPICTL_NODE $A $OMPI_MCA_p $OMPI_MCA_q $OMPI_MCA_r [$1]\"");
    let tune = "# café\n-x A=1\t--mca p 'x y'\n\nq = lost\nr\t=\t^a,b # note\n";
    let programs = "// note\n-H b\t-np 1 ./show 'c d' # note\n\n-H a:2 \\\n -x A=2 ./show\n";
    let saved: [fn(&str) -> Vec<u8>; 3] = [
        |text| text.into(),
        |text| format!("\u{feff}{}", text.trim_end().replace('\n', "\r\n")).into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    for save in saved {
        sandbox.write("tune", save(tune));
        sandbox.write("programs", save(programs));
        let run = mpiexec(&sandbox, "-launcher fork --mca q 1 --tune tune -x A=0 --app programs");
        let expected = ["a 2 x y 1 ^a,b []", "a 2 x y 1 ^a,b []", "b 0 x y 1 ^a,b [c d]"];
        assert_eq!(run.finish().sorted_lines(), expected);
    }
    sandbox.write("tune", "p = 1\r\n--mca q\r\n");
    let refused = mpiexec(&sandbox, "--tune tune true").finish();
    assert_mentions(refused.refusal(2), &["tune:2", "--mca NAME VALUE"]);
}

#[test]
fn a_launchers_parameter_stands_for_its_option() {
    let sandbox = Sandbox::new();
    let tagged = "[1,0]<stdout>:a\n";
    assert_eq!(mpiexec(&sandbox, "-n 1 --mca orte_tag_output 1 echo a").succeed(), tagged);
    let inherited =
        |line| mpiexec(&sandbox, line).env("OMPI_MCA_orte_tag_output", "true").succeed();
    assert_eq!(inherited("-n 1 -q echo a"), tagged);
    assert_eq!(inherited("-n 1 --mca orte_tag_output 0 echo a"), "a\n");
    assert_eq!(inherited("-n 1 echo a"), "a\n");
    let bad = mpiexec(&sandbox, "--prtemca hwloc_default_binding_policy nothing true").finish();
    assert_mentions(bad.refusal(2), &["hwloc_default_binding_policy", "nothing"]);
}

#[test]
fn each_program_may_have_its_own_hosts() {
    let sandbox = Sandbox::new();
    sandbox.write("hosts", "a slots=2\nb slots=3\nc slots=1\n");
    for (options, expected) in [
        ("-host b -n 1 printenv MPICTL_NODE : -host a:2,c -n 3", "b a a c"),
        ("-host a:2 printenv MPICTL_NODE : -host b", "a a b"),
        ("-host a -host b:2", "a b b"),
        ("--hostfile hosts -host b,c", "b b b c"),
        ("--default-hostfile hosts -n 3", "a a b"),
        ("--default-hostfile hosts -host d", "d"),
    ] {
        let placed = nodes_of_ranks(&sandbox.client(), &format!("-launcher fork {options}"));
        assert_eq!(placed, expected, "with {options:?}");
    }
    let outside = mpiexec(&sandbox, "--hostfile hosts -host d true").finish();
    assert_mentions(outside.refusal(2), &["host d", "host file"]);
}

#[test]
fn the_dialect_decides_the_universe_size() {
    let Some(program) = Library::Mpich5.program("dynamic") else { return };
    let sandbox = Sandbox::new();
    for (options, variable, known) in [
        ("", "", false),
        ("--allow-run-as-root", "", true),
        ("", "OpenMPI", true),
        ("--allow-run-as-root", "hydra", false),
        ("--allow-run-as-root -usize infinite", "", false),
    ] {
        let run = mpiexec(&sandbox, "-host localhost:3 -n 1").words(options).arg(&program);
        let printed = run.arg("universe").env("MPICTL_DIALECT", variable).succeed();
        assert_eq!(printed.contains("universe of 3"), known, "{options} {variable}: {printed}");
    }
    let unknown = mpiexec(&sandbox, "true").env("MPICTL_DIALECT", "lam").finish();
    assert_mentions(unknown.refusal(2), &["MPICTL_DIALECT", "openmpi"]);
}

#[test]
fn open_mpis_dialect_looks_in_the_working_directory_last() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("sub")).unwrap();
    for name in ["mine", "uname", "sub/deeper"] {
        script(&sandbox, name, "echo ours");
    }
    assert_eq!(mpiexec(&sandbox, "-n 1 mine").finish().code, 127);
    assert_eq!(mpiexec(&sandbox, "-c 1 mine").succeed(), "ours\n");
    assert_eq!(mpiexec(&sandbox, "-c 1 --wd sub deeper").succeed(), "ours\n");
    assert_eq!(mpiexec(&sandbox, "-c 1 uname").succeed(), "Linux\n");
}

#[test]
fn only_open_mpis_programs_are_found_there_in_hydras_dialect() {
    let sandbox = Sandbox::new();
    for (library, name, code) in [(Library::SystemOpenMpi, "a", 0), (Library::Mpich5, "b", 127)] {
        let Some(program) = library.program("dynamic") else { return };
        symlink(program, sandbox.path(name)).unwrap();
        assert_eq!(mpiexec(&sandbox, "-n 1").arg(name).finish().code, code, "{library:?}");
    }
}

#[test]
fn the_version_names_the_launchers_whose_options_it_takes() {
    let sandbox = Sandbox::new();
    for (dialect, named) in
        [("", [true, true]), ("openmpi", [true, false]), ("hydra", [false, true])]
    {
        let text = mpiexec(&sandbox, "-V").env("MPICTL_DIALECT", dialect).succeed();
        assert!(text.starts_with("mpiexec (mpictl) "), "{text}");
        assert_eq!(["Open MPI", "HYDRA"].map(|word| text.contains(word)), named, "{text}");
    }
}

#[test]
fn the_timeout_option_wins_over_the_variable() {
    let sandbox = Sandbox::new();
    let run = mpiexec(&sandbox, "-n 1 --timeout 1 --get-stack-traces");
    let outcome = run.env("MPIEXEC_TIMEOUT", "900").sh(HOLD).finish();
    assert_eq!(outcome.code, 124);
    assert!(outcome.stderr.lines().count() > 1, "no stacks: {}", outcome.stderr);
    mpiexec(&sandbox, "-n 1 --timeout 0 true").env("MPIEXEC_TIMEOUT", "soon").succeed();
}

#[test]
fn input_goes_to_the_chosen_rank() {
    let sandbox = Sandbox::new();
    let read = |rank| mpiexec(&sandbox, "-l -n 2 --stdin").words(rank).arg("cat").input("a\n");
    assert_eq!(read("1").succeed(), "[1] a\n");
    assert_eq!(read("none").succeed(), "");
}

#[test]
fn output_is_stamped_and_merged() {
    let sandbox = Sandbox::new();
    for (options, form) in [
        ("--timestamp-output", "TIME<stderr>:e\n"),
        ("--timestamp-output --tag-output", "TIME[1,0]<stderr>:e\n"),
        ("--output tag,time", "[TIME][1,0]<stderr>: e\n"),
        ("--output rank:raw", "[0]<stderr>: e\n"),
    ] {
        let run = mpiexec(&sandbox, "-n 1 --merge-stderr-to-stdout").words(options);
        let mut printed = run.sh("echo e >&2").succeed();
        if let Some(at) = form.find("TIME") {
            let time = at..at + "Tue Dec 29 03:37:55 2026".len();
            jiff::fmt::strtime::parse("%a %b %e %H:%M:%S %Y", &printed[time.clone()]).unwrap();
            printed.replace_range(time, "TIME");
        }
        assert_eq!(printed, form, "{options}");
    }
    let failed = mpiexec(&sandbox, "-n 1 --output merge false").finish();
    assert_mentions(failed.refusal(1), &["rank 0"]);
}

#[test]
fn output_is_kept_in_a_file_for_each_rank() {
    let sandbox = Sandbox::new();
    for (options, printed, files) in [
        ("-n 1 --output-filename a/%r", "o0\n", &[("a/%r/1/rank.0/stderr", "e0\n")][..]),
        ("-n 10 --output-filename b:nojobid,nocopy", "", &[("b/rank.09/stdout", "o9\n")]),
        ("-n 2 --output dir=c:nocopy", "", &[("c/1/rank.1/stdout", "o1\n")]),
        ("-n 1 --output file=d/x", "o0\n", &[("d/x.1.0.out", "o0\n"), ("d/x.1.0.err", "e0\n")]),
    ] {
        let run = mpiexec(&sandbox, "--oversubscribe").words(options);
        let outcome = run.sh("echo o$MPICTL_RANK; echo e$MPICTL_RANK >&2").finish();
        assert_eq!((outcome.code, outcome.text().as_str()), (0, printed), "{}", outcome.stderr);
        assert_eq!(outcome.stderr, printed.replace('o', "e"));
        files.iter().for_each(|(name, text)| assert_eq!(sandbox.read(name), *text));
    }
}
