//! The options about the launcher itself and the life of a job: help, time limits, failures, and
//! the daemons and debuggers of the other launchers.

use super::Owner::{Both, Hydra, OpenMpi};
use super::{Row, accepted, applied, refused};
use crate::mpiexec::arguments::{Request, Universe};
use crate::mpiexec::values::{choose, count, set, time_limit};

const RESTART: &str = "no rank is started again alone; --with-ft ulfm goes on without it, and \
    `mpictl run --restarts N --restart-on any` starts the job again";
const STANDING: &str = "start a standing cluster with `mpictl coordinator` and `mpictl agent`, and \
    choose it with --profile";
const DEBUG: &str = "run the ranks under a debugger, as in `mpiexec -n 2 gdb -batch -ex run -ex bt \
    PROGRAM`, or see where they are with `mpictl stacks JOB`";
const STATUS: &str = "`mpictl status JOB --json` shows a job's state, nodes and process ids";

pub const ROWS: &[Row] = &[
    applied("h help", 0, Both, |line, _| set(&mut line.request, Some(Request::Help))),
    applied("V version info", 0, Both, |line, _| set(&mut line.request, Some(Request::Version))),
    applied("pmi_args", 1, Hydra, |line, values| {
        let port = values.text()?.parse().map_err(|_| "the first value must be a port")?;
        set(&mut line.request, Some(Request::Singleton(port)))
    }),
    applied("usize", 1, Hydra, |line, values| {
        let universe = match values.text()?.to_ascii_lowercase().as_str() {
            "system" => Universe::System,
            "infinite" => Universe::Infinite,
            text => Universe::Of(count(text).map_err(|rule| rule + ", SYSTEM or INFINITE")?),
        };
        set(&mut line.all.universe, Some(universe))
    }),
    applied("timeout", 1, OpenMpi, |line, values| {
        set(&mut line.all.timeout, Some(time_limit(&values.text()?)?))
    }),
    applied("spawn-timeout", 1, OpenMpi, |line, values| {
        set(&mut line.all.start_timeout, time_limit(&values.text()?)?)
    }),
    applied("get-stack-traces report-state-on-timeout", 0, OpenMpi, |line, _| {
        set(&mut line.all.stacks_on_timeout, true)
    }),
    applied("g gpus-per-proc", 1, Hydra, |line, values| match values.text()? {
        text if text.eq_ignore_ascii_case("auto") => set(&mut line.all.gpus, 0),
        text => set(&mut line.all.gpus, count(&text).map_err(|rule| rule + ", or AUTO")?),
    }),
    refused("gpu-subdevs-per-proc", 1, Hydra, "write -gpus-per-proc N, which gives whole GPUs"),
    // On a cluster, the agents' `--allow-root` decides.
    accepted("allow-run-as-root", 0, OpenMpi),
    // These tune, or ask for the messages of, parts that mpictl does not have.
    accepted("v verbose", 0, Both),
    accepted("demux topolib", 1, Hydra),
    accepted("q quiet show-progress no-ready-msg enable-instant-on-support", 0, OpenMpi),
    accepted("d debug-devel debug-daemons debug-daemons-file leave-session-attached", 0, OpenMpi),
    // These two ask for what mpictl always does.
    accepted("disable-recovery set-sid", 0, OpenMpi),
    applied("enable-auto-cleanup", 0, Hydra, |line, _| set(&mut line.all.outlives_ranks, false)),
    applied("disable-auto-cleanup", 0, Hydra, |line, _| set(&mut line.all.outlives_ranks, true)),
    applied("with-ft", 1, OpenMpi, |line, values| {
        let on = ["ulfm", "mpi", "yes", "true"].map(|word| (word, true));
        let words = [&on[..], &[("no", false), ("false", false)]].concat();
        set(&mut line.all.outlives_ranks, choose(&values.text()?, &words)?)
    }),
    refused("enable-recovery continuous", 0, OpenMpi, RESTART),
    refused("max-restarts", 1, OpenMpi, RESTART),
    refused(
        "report-child-jobs-separately",
        0,
        OpenMpi,
        "a spawned rank that fails ends the job; start it through a script that exits with 0",
    ),
    refused(
        "runtime-options rtos",
        1,
        OpenMpi,
        "write each as an option of its own, such as --timeout SECONDS",
    ),
    refused(
        "forward-signals",
        1,
        OpenMpi,
        "SIGUSR1 and SIGUSR2 are always forwarded; send others with `mpictl signal JOB SIG`",
    ),
    refused("pmi-port", 0, Hydra, "leave it out, and let wrappers keep the descriptor PMI_FD open"),
    refused("profile", 0, Hydra, "leave it out; to choose a cluster, write --profile FILE"),
    refused("dvm terminate system-server", 0, OpenMpi, STANDING),
    refused("hnp report-uri singleton keepalive", 1, OpenMpi, STANDING),
    refused("nameserver", 1, Hydra, "names are shared within a job: join the programs with `:`"),
    refused("ompi-server", 1, OpenMpi, "names are shared within a job: join the programs with `:`"),
    refused("debug", 0, Both, DEBUG),
    refused("tv stop-on-exec stop-in-init stop-in-app", 0, OpenMpi, DEBUG),
    refused("debugger", 1, OpenMpi, DEBUG),
    refused("output-proctable", 0, OpenMpi, STATUS),
    refused("report-events", 1, OpenMpi, STATUS),
    refused("report-pid", 1, OpenMpi, "the shell has it in $!, and `mpictl kill JOB` needs none"),
];
