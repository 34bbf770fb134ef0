//! Every MPI library does the same things across two agents, with no option that names it. The table
//! in docs/mpi.md is this file's matrix.

use crate::rig::{Client, Cluster, Library, Sandbox, assert_mentions};

/// A library, with what its user puts in the environment to choose among its protocols.
#[derive(Clone, Copy)]
struct Subject(Library, &'static str);

impl Subject {
    /// Runs a job that must succeed and leave nothing, and returns its sorted output.
    #[track_caller]
    fn lines(
        self,
        client: &Client,
        options: &str,
        name: &'static str,
        steps: &str,
    ) -> Option<Vec<String>> {
        let run = client.run(options).words(self.1).arg(self.0.program(name)?);
        let lines = run.words(steps).finish().sorted_lines();
        client.sandbox.assert_nothing_left();
        Some(lines)
    }

    #[track_caller]
    fn expect(self, ranks: u32, name: &'static str, steps: &str, expected: &[impl AsRef<str>]) {
        let options = format!("--local-agents 2 -n {ranks}");
        if let Some(lines) = self.lines(&Sandbox::new().client(), &options, name, steps) {
            assert_eq!(lines, expected.iter().map(AsRef::as_ref).collect::<Vec<_>>());
        }
    }

    fn hello(self) {
        self.expect(2, "mpi", "hello", &["rank 0 of 2", "rank 1 of 2"]);
    }

    fn allreduce(self) {
        let host = nix::unistd::gethostname().unwrap().into_string().unwrap();
        let line = |rank| {
            format!("rank {rank} of 4: sum 10, node of 2 from rank {}, on {host}", rank / 2 * 2)
        };
        self.expect(4, "mpi", "allreduce", &[0, 1, 2, 3].map(line));
    }

    fn abort(self) {
        let Some(program) = self.0.program("mpi") else { return };
        let sandbox = Sandbox::new();
        let client = sandbox.client();
        let run = client.run("--local-agents 2 -n 2").words(self.1).arg(program);
        let outcome = run.words("abort 1 7").finish();
        client.assert_failed(&outcome, 7, "abort").assert_blames(1, "called MPI_Abort with code 7");
        assert_mentions(&outcome.stderr, &["rank 1 of 2 gives up"]);
    }

    /// A line that was not flushed arrives while the rank runs, also behind a wrapper, and after a crash.
    fn output(self) {
        let Some(program) = self.0.program("unflushed") else { return };
        let sandbox = Sandbox::new();
        let run = || sandbox.client().run("--local-agents 2 -n 2").words(self.1);
        let mut wrapped = run().arg("env").arg(&program).start();
        wrapped.wait_for_output("a plain line\n", 2);
        wrapped.terminate();
        for wrapper in ["", "env"] {
            let outcome = run().words(wrapper).arg(&program).arg("crash").finish();
            assert_mentions(&outcome.text(), &["2 arguments\n", "rank 0 of 2\n", "rank 1 of 2\n"]);
            assert_eq!(outcome.text().matches("a plain line\n").count(), 2);
            assert_eq!(outcome.stderr.matches("unfinished").count(), 2);
        }
    }

    /// The parents fill n1 and n2, so the children must go to n3 and n4.
    fn spawn(self) {
        let sandbox = Sandbox::new();
        let cluster = Cluster::with_agents(&sandbox, 4);
        let options = "-n 4 --cpus-per-rank 2";
        let Some(lines) = self.lines(&cluster.admin(), options, "dynamic", "spawn=4") else {
            return;
        };
        let child = |rank| {
            let node = 3 + rank / 2;
            format!("child {rank} of 4, 8 together, app 0, \"a b=c\", on n{node} in work")
        };
        assert_eq!(lines[0], "4 parents, 8 together");
        assert_eq!(lines[1..], [0, 1, 2, 3].map(child));
    }

    fn failed_spawn(self) {
        let Some(program) = self.0.program("dynamic") else { return };
        let sandbox = Sandbox::new();
        let run = sandbox.client().run("--local-agents 2 -n 2").words(self.1).arg(program);
        let outcome = run.words("program=./absent spawn=1").finish();
        assert_eq!(
            (outcome.code, outcome.text()),
            (0, "spawn failed\n".into()),
            "{}",
            outcome.stderr
        );
        assert_mentions(&outcome.stderr, &["MPI_Comm_spawn failed: cannot run \"./absent\""]);
        sandbox.assert_nothing_left();
    }

    fn names(self) {
        let steps = "lookup=a publish=a publish=a lookup=a unpublish=a lookup=a";
        let expected = [
            "lookup a: failed",
            "lookup a: failed",
            "lookup a: port-of-a",
            "publish a: done",
            "publish a: failed",
            "unpublish a: done",
        ];
        self.expect(2, "dynamic", steps, &expected);
    }

    fn universe(self) {
        let options = "--local-agents 2 --universe-size 9";
        if let Some(lines) = self.lines(&Sandbox::new().client(), options, "dynamic", "universe") {
            assert_eq!(lines, ["universe of 9"; 2]);
        }
    }

    fn session(self) {
        self.expect(2, "dynamic", "session", &["rank 0 of 2", "rank 1 of 2"]);
    }
}

/// Makes a module for each library, with one test for each case that is listed after it.
macro_rules! matrix {
    ($($row:ident = $library:ident $($options:literal)?: $($case:ident)*;)*) => {$(
        mod $row {
            const SUBJECT: super::Subject =
                super::Subject(super::Library::$library, concat!($($options)?));
            $(
                #[test]
                fn $case() {
                    SUBJECT.$case();
                }
            )*
        }
    )*};
}

matrix! {
    // Debian builds MPICH on UCX, where it never sends a spawn request.
    system_mpich = SystemMpich: hello allreduce output abort names universe session;
    mpich_5 = Mpich5: hello allreduce output abort spawn names universe session;
    mvapich = Mvapich: hello allreduce output abort spawn failed_spawn names universe session;
    mvapich_pmi_2 = Mvapich "--env MPIR_CVAR_PMI_VERSION=2": hello allreduce output abort spawn failed_spawn names universe session;
    intel_mpi = IntelMpi: hello allreduce output abort spawn failed_spawn names universe session;
    // Sessions came with version 5.
    system_open_mpi = SystemOpenMpi: hello allreduce output abort spawn names universe;
    open_mpi_4 = OpenMpi4: hello allreduce output abort spawn names universe;
    open_mpi_5 = OpenMpi5: hello allreduce output abort spawn names universe session;
    open_mpi_5_with_pmix_6 = OpenMpi5WithPmix6: hello allreduce output abort spawn names universe session;
}

#[test]
fn slurms_client_exchanges_keys_attributes_and_names_and_spawns() {
    let expected = [
        "child 0 of 2: c;d e",
        "child 1 of 2: c;d e",
        r"rank 0 of 4: [;\ =3;;] key1 p;q",
        r"rank 1 of 4: [;\ =2;;] key1 p;q",
        r"rank 2 of 4: [;\ =1;;] key3 p;q",
        r"rank 3 of 4: [;\ =0;;] key3 p;q",
    ];
    Subject(Library::SlurmPmi2, "").expect(4, "slurm_pmi2", "", &expected);
}

#[test]
fn slurms_client_aborts() {
    let Some(program) = Library::SlurmPmi2.program("slurm_pmi2") else { return };
    let sandbox = Sandbox::new();
    let client = sandbox.client();
    let outcome = client.run("--local-agents 2 -n 2").arg(program).arg("abort").finish();
    client.assert_failed(&outcome, 1, "abort").assert_blames(1, "called MPI_Abort");
}
