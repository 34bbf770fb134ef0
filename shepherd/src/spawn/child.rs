//! What a rank does between `clone` and `exec`.
//!
//! It runs in its parent's memory while the parent is suspended, so it only makes system calls:
//! it must not allocate, lock or panic. It reports by writing to the [`ExecPlan`].

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sched::sched_setaffinity;
use nix::sys::resource::setrlimit;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, sigprocmask};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Pid, getppid, read, setpgid, setsid, write};

use super::program::{PMI_FD, RankContext, StartStep};

pub(super) const SHELL: &CStr = c"/bin/sh";

/// The size of the child's stack, which is several times what an unoptimised build uses.
const STACK_BYTES: usize = 64 << 10;

#[repr(align(16))]
struct Stack {
    _bytes: [u8; STACK_BYTES],
}

/// Everything that the child needs, made in advance, and the fields in which it reports.
pub(super) struct ExecPlan<'a> {
    pub context: &'a RankContext<'a>,
    pub directory: &'a CStr,
    /// The paths to try, in order.
    pub candidates: &'a [CString],
    /// [`SHELL`], the program's name, its arguments and a null.
    pub shell_argv: &'a mut [*const c_char],
    /// The environment's entries, and a null.
    pub envp: &'a [*const c_char],
    pub parent: Pid,
    /// The index of the last candidate that the child tried. The child sets it.
    pub tried: usize,
    /// The step at which the child failed. The child sets it.
    pub failure: Option<(StartStep, Errno)>,
}

/// Starts the child, and returns once it has passed `exec` or exited.
pub(super) fn launch(plan: &mut ExecPlan<'_>) -> Result<Pid, Errno> {
    // On our own stack every page of it would be touched, and the child uses few.
    let mut stack = Box::<Stack>::new_uninit();
    let top = stack.as_mut_ptr().wrapping_add(1).cast();
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: CLONE_VFORK suspends this thread for as long as the child uses the stack and the
    // plan, so both outlive that use and have a single user.
    let pid = unsafe { libc::clone(child_main, top, flags, ptr::from_mut(plan).cast()) };
    Errno::result(pid).map(Pid::from_raw)
}

extern "C" fn child_main(plan: *mut c_void) -> c_int {
    // SAFETY: this is the pointer that `launch` made from its exclusive reference.
    let plan = unsafe { &mut *plan.cast::<ExecPlan<'_>>() };
    plan.failure = Some(match set_up_process(plan) {
        Ok(()) => (StartStep::Exec, exec(plan)),
        Err(failure) => failure,
    });
    127
}

/// Gives the child its cgroups, CPUs, process group, descriptors and directory.
fn set_up_process(plan: &ExecPlan<'_>) -> Result<(), (StartStep, Errno)> {
    let RankContext { cgroups, cpus, .. } = plan.context;
    for cgroup in *cgroups {
        write(cgroup, b"0").map_err(|errno| (StartStep::Cgroup, errno))?;
    }
    if let Some(cpus) = cpus {
        sched_setaffinity(Pid::from_raw(0), cpus).map_err(|errno| (StartStep::Affinity, errno))?;
    }
    detach_from_parent(plan).map_err(|errno| (StartStep::Process, errno))?;
    // SAFETY: the path is a live C string.
    let entered = unsafe { libc::chdir(plan.directory.as_ptr()) };
    Errno::result(entered).map(drop).map_err(|errno| (StartStep::Directory, errno))
}

/// Gives the child its own process group, descriptors, limits, umask and signal mask, and makes it die with
/// its parent.
fn detach_from_parent(plan: &ExecPlan<'_>) -> Result<(), Errno> {
    let RankContext { stdin, stdout, stderr, pmi, inherited, .. } = *plan.context;
    if plan.context.controls_terminal {
        setsid()?;
        // SAFETY: the call takes only numbers.
        Errno::result(unsafe { libc::ioctl(stdin.as_raw_fd(), libc::TIOCSCTTY, 0) })?;
    } else {
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    }
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    if getppid() != plan.parent {
        return Err(Errno::ESRCH);
    }
    // Under Yama, only this lets a debugger below the shepherd attach. Other kernels refuse it.
    // SAFETY: the call takes only numbers.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, plan.parent.as_raw() as libc::c_ulong, 0, 0, 0) };
    // The sources are all above 2, and PMI_FD comes last in case it is one of them.
    let pmi = pmi.map(|socket| (socket, PMI_FD));
    for (source, target) in [(stdin, 0), (stdout, 1), (stderr, 2)].into_iter().chain(pmi) {
        install_descriptor(source, target)?;
    }
    for limit in &inherited.limits {
        setrlimit(limit.resource, limit.soft, limit.hard)?;
    }
    if let Some(mask) = inherited.umask {
        umask(mask);
    }
    sigprocmask(SigmaskHow::SIG_SETMASK, Some(&SigSet::empty()), None)
}

/// Makes `source` available as descriptor `target` after `exec`.
fn install_descriptor(source: BorrowedFd<'_>, target: c_int) -> Result<(), Errno> {
    // SAFETY: the child has its own descriptor table, so nothing that the parent owns is closed.
    let result = unsafe {
        if source.as_raw_fd() == target {
            libc::fcntl(target, libc::F_SETFD, 0)
        } else {
            libc::dup2(source.as_raw_fd(), target)
        }
    };
    Errno::result(result).map(drop)
}

/// Whether a file that the kernel cannot execute is text with no `#!` line, and so is meant for the shell.
fn is_plain_script(path: &CStr) -> bool {
    let mut start = [0; 128];
    let file = open(path, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty());
    let Ok(length) = file.and_then(|file| read(file, &mut start)) else { return false };
    let mut first_line = start.iter().take(length).take_while(|byte| **byte != b'\n');
    let names_interpreter = start.starts_with(b"#!") && !start.starts_with(b"#!\n");
    !(names_interpreter || start.starts_with(b"\x7fELF") || first_line.any(|byte| *byte == 0))
}

/// Searches as a shell does, and returns only if nothing could be run.
fn exec(plan: &mut ExecPlan<'_>) -> Errno {
    let mut outcome = Errno::ENOENT;
    let (shell_argv, envp) = (plan.shell_argv.as_mut_ptr(), plan.envp.as_ptr());
    for (index, path) in plan.candidates.iter().enumerate() {
        plan.tried = index;
        // SAFETY: both arrays hold live C strings up to a null, and `shell_argv` has at least two
        // entries before its null.
        unsafe { libc::execve(path.as_ptr(), shell_argv.add(1), envp) };
        match Errno::last() {
            Errno::ENOEXEC if is_plain_script(path) => {
                // SAFETY: as above; the entry that is replaced is the program's name.
                unsafe {
                    shell_argv.add(1).write(path.as_ptr());
                    libc::execve(SHELL.as_ptr(), shell_argv, envp);
                }
                return Errno::ENOEXEC;
            }
            Errno::EACCES => outcome = Errno::EACCES,
            only if plan.candidates.len() == 1 => return only,
            Errno::ENOENT | Errno::ENOTDIR | Errno::ESTALE | Errno::ENODEV | Errno::ETIMEDOUT => {}
            other => return other,
        }
    }
    outcome
}
