//! Clears the state that this process inherited and would otherwise hand on to its children, and holds
//! what ranks get in its place.

use std::ffi::c_int;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io, ptr};

use mpictl_common::process_settings::{self, Limit};
use mpictl_proto::v1 as pb;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::sys::stat::{Mode, umask};

/// The limit on open files as it was before [`prepare`] raised it. Ranks do not get the raised one,
/// because programs that use `select` break on descriptors above 1023.
#[derive(Debug, Clone, Copy)]
pub struct DescriptorLimit {
    pub soft: u64,
    pub hard: u64,
}

/// The umask and the limits that a rank is given just before `exec`. The default changes nothing.
#[derive(Default)]
pub struct Inherited {
    pub(super) umask: Option<Mode>,
    /// They are set in order, so a later one replaces an earlier one of the same resource.
    pub(super) limits: Vec<Limit>,
}

impl Inherited {
    /// Takes the submitter's settings. Without them, ranks get those that the agent was started with.
    pub fn new(open_files: DescriptorLimit, submitter: Option<&pb::ProcessSettings>) -> Self {
        let DescriptorLimit { soft, hard } = open_files;
        let mut limits = vec![Limit { resource: Resource::RLIMIT_NOFILE, soft, hard }];
        // A limit that this process has already would cost each rank a call for nothing.
        let differs = |limit: &Limit| {
            limit.resource == Resource::RLIMIT_NOFILE
                || getrlimit(limit.resource) != Ok((limit.soft, limit.hard))
        };
        limits
            .extend(submitter.into_iter().flat_map(process_settings::limits_here).filter(differs));
        Self { umask: submitter.map(|it| Mode::from_bits_truncate(it.umask)), limits }
    }

    /// Gives this process the ranks' umask, for the logs and directories that it makes for them. The
    /// owner keeps all rights, since the shepherd must be able to use what it makes.
    pub fn share_umask(&self) {
        if let Some(mask) = self.umask {
            umask(mask - Mode::S_IRWXU);
        }
    }
}

/// Starts a session, gives every signal its default action, marks inherited descriptors
/// close-on-exec, and raises the limit on open files as far as it goes. The caller blocks the
/// signals that it must survive.
pub fn prepare() -> io::Result<DescriptorLimit> {
    // Ranks share this session. The kernel may schedule each session as a group, and with one for
    // each rank a PMI request costs a quarter more.
    nix::unistd::setsid()?;
    default_dispositions();
    for entry in fs::read_dir("/proc/self/fd")? {
        let fd = entry?.file_name().to_str().and_then(|name| name.parse().ok());
        if let Some(fd @ 3..) = fd {
            // SAFETY: setting this flag touches no memory and closes nothing in this process.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    Ok(DescriptorLimit { soft, hard })
}

/// Unblocks every signal in this thread. A child inherits the mask, and few programs clear it.
pub fn unblock_signals() {
    // It can fail only for an invalid argument.
    let _ = SigSet::empty().thread_set_mask();
}

/// Makes the command's process start with no signal blocked. The shepherd must call it for any
/// program but this binary, whose roles call [`set_up_helper_signals`].
pub fn start_unblocked(command: &mut Command) {
    let unblock = || {
        unblock_signals();
        Ok(())
    };
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(unblock) };
}

/// Clears the mask that the sidecar, the stager or the tracer has inherited from the shepherd.
///
/// They must still survive the signals that a batch system sends to every process of a job, and the
/// one for a file that is too large. These get a handler that does nothing, which no child inherits.
pub fn set_up_helper_signals() {
    extern "C" fn do_nothing(_: c_int) {}
    let action =
        SigAction::new(SigHandler::Handler(do_nothing), SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGXFSZ] {
        // SAFETY: the handler touches nothing. The call can fail only for an invalid argument.
        let _ = unsafe { sigaction(signal, &action) };
    }
    unblock_signals();
}

/// Gives every signal its default action. It uses the bare system call, because glibc hides two
/// signals that its `posix_spawn` leaves ignored.
pub fn default_dispositions() {
    const SIGSET_BYTES: usize = 8;
    let default = [0u64; 4];
    for signal in 1..=64 {
        // SAFETY: the array is as large as the kernel's `sigaction`, and all zeros mean SIG_DFL.
        // The call fails harmlessly for SIGKILL and SIGSTOP.
        unsafe {
            let old = ptr::null_mut::<u64>();
            libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), old, SIGSET_BYTES)
        };
    }
}
