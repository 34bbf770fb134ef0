//! Serves an MPI program that was started without a launcher and then calls `MPI_Comm_spawn`.
//!
//! MPICH listens on a port, runs `mpiexec -pmi_args PORT ...` as its child, and waits for a
//! connection. That mpiexec runs a job whose one rank is the bridge, the hidden command `mpictl
//! bridge`. The bridge stands in for the program: it connects to the port, exchanges a greeting,
//! and then copies bytes between the program and its own PMI socket.

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use clap::{Args, value_parser};
use mpictl_common::ids::{AttemptId, JobId};
use mpictl_shepherd::kvs_name;
use mpictl_shepherd::spawn::inherited_pmi_socket;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getppid};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use super::arguments::{Arguments, Program};
use crate::failure::Failure;
use crate::signals::Signals;

/// How long the greeting may take. The program is waiting for it, and answers at once with one
/// short line.
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_GREETING_BYTES: u64 = 1024;

/// Returns the arguments of the job that runs the bridge. The program is our parent process. The
/// process id in `-pmi_args` is not used, because some versions of MPICH give the child's.
pub(super) fn job(port: u16) -> Arguments {
    let command = ["/proc/self/exe", "bridge", &port.to_string(), &getppid().to_string()];
    let program = Program { command: command.map(Into::into).into(), ..Program::default() };
    Arguments { programs: vec![program], ..Arguments::default() }
}

#[derive(Args)]
pub struct Bridge {
    port: u16,
    #[arg(value_parser = value_parser!(i32).range(1..))]
    program: i32,
    #[arg(env = "MPICTL_JOB")]
    job: JobId,
}

impl Bridge {
    /// Relays PMI until the program has finalized or gone.
    pub async fn execute(self) -> Result<(), Failure> {
        let mut signals = Signals::listen(&[Signal::SIGTERM])?;
        let failed = |error: io::Error| {
            Failure::launcher(format!(
                "cannot serve the MPI program on port {}: {error}",
                self.port
            ))
        };
        let mut pmi = inherited_pmi_socket()
            .and_then(|socket| socket.set_nonblocking(true).and(UnixStream::from_std(socket)))
            .map_err(failed)?;
        let greeted = timeout(GREETING_TIMEOUT, self.greet()).await;
        let mut program = greeted.map_err(io::Error::from).flatten().map_err(failed)?;
        let ((mut requests, mut replies_to), (mut replies, mut requests_to)) =
            (program.split(), pmi.split());
        // The result of copying is not needed: the shepherd knows whether the program finalized.
        tokio::select! {
            _ = tokio::io::copy(&mut requests, &mut requests_to) => {}
            _ = tokio::io::copy(&mut replies, &mut replies_to) => {}
            // The job is being ended. Without the signal, the program would wait for its children
            // for ever.
            signal = signals.next() => drop(kill(Pid::from_raw(self.program), signal)),
        }
        Ok(())
    }

    /// Connects to the program, and exchanges PMI's `singinit` messages with it.
    async fn greet(&self) -> io::Result<TcpStream> {
        let mut program = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await?;
        program.set_nodelay(true)?;
        program.write_all(b"cmd=singinit authtype=none\n").await?;
        // The program sends nothing more until this line is answered, so the buffer can be dropped.
        let mut line = Vec::new();
        BufReader::new((&mut program).take(MAX_GREETING_BYTES))
            .read_until(b'\n', &mut line)
            .await?;
        if !line.starts_with(b"cmd=singinit ") {
            return Err(io::Error::other("it does not answer as an MPI library does"));
        }
        let name = kvs_name(AttemptId { job: self.job, attempt: 1 }, 0);
        let info = format!("cmd=singinit_info versionok=yes stdio=no kvsname={name}\n");
        program.write_all(info.as_bytes()).await?;
        Ok(program)
    }
}
