//! Everything that runs on a node as the job's user. This crate never imports the agent.
//!
//! # Five programs
//!
//! Each is a hidden subcommand of the `mpictl` binary, with a folder of its own. The agent starts
//! the shepherd, and the shepherd starts the other four when it needs them.
//!
//! | Command | Folder | Job |
//! |---|---|---|
//! | `mpictl shepherd` | `shepherd/` | Starts one share's ranks, and serves their streams and PMI. |
//! | `mpictl pmix` | [`sidecar`] | Hosts libpmix's server, if a rank speaks PMIx. |
//! | `mpictl stage` | [`stager`] | Fetches the job's files, and uploads its results. |
//! | `mpictl trace` | [`tracer`] | Takes backtraces of the ranks. |
//! | `mpictl runner` | `shepherd/exec/` | Runs one command of `mpictl exec`, and carries its streams. |
//!
//! A *share* is the part of one attempt of a job that lies on one node.
//!
//! # What the shepherd is built on
//!
//! | Module | Job |
//! |---|---|
//! | [`rank_set`] | Makes the shepherd's decisions, with no I/O. The simulation drives it too. |
//! | `environment`, `gpu_variables`, `hints`, `open_mpi`, `frameworks` | Build a rank's environment, with settings for its MPI library, PyTorch and JAX. |
//! | `finalize_hang` | Recognises MPICH 4.0's hang in `MPI_Finalize`. |
//! | `linkage` | Finds which MPI library a program is linked with. |
//! | [`spawn`] | Starts, signals and reaps processes. |
//! | `memory_maps` | Lists the files that a process has mapped. |
//!
//! # What the agent uses
//!
//! The agent needs only these, to start a shepherd and to clean up after one. It may call them as
//! root, so they must trust nothing that a job can write.
//!
//! | Module | Job |
//! |---|---|
//! | [`frame`] | Frames the messages on the shepherd's socket. |
//! | [`cgroup`] | Reads and writes cgroup files. |
//! | [`process_tree`] | Finds and kills leftover processes. |
//! | [`shared_memory`] | Removes leftover files from `/dev/shm`. |
//! | [`remove_tree`] | Removes a job directory. |
//! | [`spawn::output_file`] | Makes the file that takes a shepherd's standard error. |

#![cfg_attr(test, allow(clippy::disallowed_methods, reason = "tests may start bare tasks"))]

pub mod cgroup;
mod environment;
mod finalize_hang;
pub mod frame;
mod frameworks;
mod gpu_variables;
mod hints;
pub mod linkage;
mod memory_maps;
mod open_files;
mod open_mpi;
pub mod process_tree;
pub mod rank_set;
pub mod shared_memory;
mod shepherd;
pub mod sidecar;
#[allow(unsafe_code)]
pub mod spawn;
pub mod stager;
pub mod tracer;

pub use mpictl_storage::remove_tree;

pub use self::environment::kvs_name;
pub use self::finalize_hang::can_hang_in_finalize;
pub use self::linkage::mpi_library;
pub use self::shepherd::{main, runner_main};
