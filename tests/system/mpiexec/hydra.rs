//! Runs the same command lines under Hydra and under mpictl. Hosts are loopback addresses, so that Hydra
//! asks no name server. It reaches them through a stand-in for ssh, because with `-launcher fork`
//! its ranks inherit the whole environment whatever the options say.

use std::fs;
use std::process::Stdio;

use super::{require_program, script};
use crate::rig::{Sandbox, programs};

/// Stands in for ssh. It runs the command here, with an empty environment.
const SSH: &str = r#"while [ "${1#-}" != "$1" ]; do shift; done; shift; exec env -i sh -c "$*""#;

/// Prints where and how a rank was started. It uses one write, since Hydra does not keep lines whole.
const REPORT: &str = r#"echo "$PMI_RANK/$PMI_SIZE $MPI_LOCALRANKID/$MPI_LOCALNRANKS $(pwd -P) [$*]" \
    $(env | grep -E '^(T_|GFORTRAN_)' | sort)"#;

/// Prints two lines on stdout and one on stderr.
const TALK: &str = r#"printf "one $PMI_RANK\ntwo\n"; echo "three $PMI_RANK" >&2"#;

struct Comparison(Sandbox);

/// What a job wrote. Lines are sorted, since ranks print in any order.
#[derive(Debug, PartialEq)]
struct Written {
    stdout: Vec<String>,
    stderr: Vec<String>,
    files: Vec<(String, Vec<String>)>,
}

impl Comparison {
    fn new() -> Option<Self> {
        require_program("mpiexec.mpich")?;
        let sandbox = Sandbox::new();
        for (name, text) in [("ssh", SSH), ("report", REPORT), ("talk", TALK)] {
            script(&sandbox, name, text);
        }
        fs::create_dir(sandbox.path("sub")).unwrap();
        Some(Self(sandbox))
    }

    /// Checks that both launchers give the same output for a command line that starts `ranks` ranks.
    /// In `line`, `@2` stands for the host 127.0.0.2. Leading `NAME=VALUE` words set variables.
    #[track_caller]
    fn assert_same(&self, line: &str, ranks: usize) {
        let line = line.replace('@', "127.0.0.");
        let (hydra, ours) = (self.run(&line, true), self.run(&line, false));
        assert_eq!(ours, hydra, "{line}");
        let files = ours.files.iter().flat_map(|(_, lines)| lines);
        let all = ours.stdout.iter().chain(&ours.stderr).chain(files);
        let lines_each = if line.ends_with("./talk") { 3 } else { 1 };
        assert_eq!(all.count(), ranks * lines_each, "{line}: {ours:?}");
    }

    #[track_caller]
    fn run(&self, line: &str, hydra: bool) -> Written {
        let (sandbox, out) = (&self.0, self.0.path("out"));
        fs::create_dir(&out).unwrap();
        let mut command = match (hydra, line.contains("127.") || line.contains("hosts")) {
            (true, true) => sandbox
                .command("mpiexec.mpich -localhost 127.0.0.1 -launcher ssh -launcher-exec")
                .arg(sandbox.path("ssh")),
            (true, false) => sandbox.command("mpiexec.mpich -localhost 127.0.0.1"),
            (false, true) => sandbox.client().mpictl("mpiexec -launcher fork"),
            (false, false) => sandbox.client().mpictl("mpiexec"),
        };
        let (variables, words) = line.split_at(line.find(['-', '.']).unwrap());
        for setting in "T_A=a T_B=b=2".split(' ').chain(variables.split_whitespace()) {
            let (name, value) = setting.split_once('=').unwrap();
            command = command.env(name, value);
        }
        // Hydra can die of passing on the end of its input to a rank that has gone.
        let outcome = command.words(words).stdin(Stdio::piped()).finish();
        assert_eq!(outcome.code, 0, "{line}: {}", outcome.stderr);
        let read = |entry: fs::DirEntry| {
            let text = fs::read_to_string(entry.path()).unwrap();
            (entry.file_name().into_string().unwrap(), sorted(&text))
        };
        let mut files: Vec<_> = fs::read_dir(&out).unwrap().flatten().map(read).collect();
        files.sort();
        fs::remove_dir_all(out).unwrap();
        Written { stdout: sorted(&outcome.text()), stderr: sorted(&outcome.stderr), files }
    }
}

fn sorted(text: &str) -> Vec<String> {
    let mut lines: Vec<_> = text.split_inclusive('\n').map(str::to_owned).collect();
    lines.sort();
    lines
}

#[test]
fn ranks_land_on_the_same_hosts() {
    let Some(both) = Comparison::new() else { return };
    both.0.write("hosts", "# first\n127.0.0.3:2\n\n127.0.0.2\n127.0.0.2:2\n");
    both.0.write("config", "# two programs\n-n 1 ./report a\n-n 3 -env T_A 1 ./report b c\n");
    for (line, ranks) in [
        ("./report", 1),
        ("--NP=3 ./report -n 2", 3),
        ("-ppn 2 ./report", 2),
        ("-hosts @2:2,@3 -n 7 ./report", 7),
        ("-hosts @4,@3:3,@2 -n 2 ./report", 2),
        ("-hosts @2,@2,@3:3 -ppn 2 -n 5 ./report", 5),
        ("-hosts @2:2,@3 -n 2 ./report a : -n 3 ./report b", 5),
        ("-hosts @2:2,@3 ./report a : -n 1 ./report b", 4),
        ("-hosts @2,@3,@2:2 -n 6 echo", 6),
        ("-f hosts ./report", 5),
        ("-machinefile hosts -ppn 1 -configfile config", 4),
    ] {
        // Hydra numbers a host that comes back as a further node.
        let label = if line.ends_with("echo") { "%h/%r:" } else { "%h/%p:" };
        both.assert_same(&format!("-prepend-pattern {label} {line}"), ranks);
    }
    both.assert_same("HYDRA_HOST_FILE=hosts -prepend-pattern %h: -n 6 ./report", 6);
    both.assert_same("HYDRA_HOST_FILE=hosts -prepend-pattern %h: -hosts @4 ./report", 1);
}

#[test]
fn ranks_get_the_same_environment_directory_and_cpus() {
    let Some(both) = Comparison::new() else { return };
    for line in [
        "-genv T_A 1 -genv T_C=2=3 -env T_A 4 ./report : ./report",
        "-genvnone -genv T_C 1 ./report : -envall ./report",
        "-genvlist T_A,T_X -envlist T_B ./report : ./report",
        "-genvall -envnone -env T_C 1 ./report : ./report",
        "-wdir sub ../report : ./report",
        "-iface lo -n 2 printenv MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE",
    ] {
        both.assert_same(&format!("-hosts @2 {line}"), 2);
    }
    for unit in ["none", "core", "hwthread", "socket", "numa"] {
        let line = format!("-l -n 3 -bind-to {unit} grep Cpus_allowed_list /proc/self/status");
        both.assert_same(&line, 3);
    }
}

#[test]
fn output_is_labelled_and_filed_the_same() {
    let Some(both) = Comparison::new() else { return };
    for options in [
        "-l",
        "-prepend-pattern %g.%r%%",
        "-outfile-pattern out/%r.%g -errfile-pattern out/errors",
        "-l -outfile out/all -errfile out/all",
        "-hosts @2,@3 -errfile-pattern out/%h-%p",
    ] {
        both.assert_same(&format!("{options} -n 3 ./talk"), 3);
    }
}

#[test]
fn mpi_sees_the_same_world() {
    let (Some(both), Some(mpi)) = (Comparison::new(), programs::mpich()) else { return };
    std::os::unix::fs::symlink(mpi, both.0.path("mpi")).unwrap();
    let line = "-hosts 127.0.0.2:2,127.0.0.3 -n 1 ./mpi allreduce : -n 3 ./mpi allreduce";
    let ours = both.run(line, false).stdout;
    assert_eq!(ours, both.run(line, true).stdout);
    assert!(ours[3].starts_with("rank 3 of 4: sum 10, node of 3 from rank 0"), "{ours:?}");
}
