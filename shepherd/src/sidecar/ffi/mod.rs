//! A safe interface to libpmix, which is loaded at run time. This and `crate::spawn` are the only
//! unsafe code in the crate.
//!
//! A process may [`Library::load`] and [`Library::serve`] once. The library is never unloaded or
//! finalized: its state ends with the process, and its files with the job's directory.

mod layout;
pub mod port_guard;
mod replies;
mod upcalls;

use std::error::Error;
use std::ffi::{OsStr, OsString, c_char, c_int, c_void};
use std::ops::Range;
use std::{mem, ptr};

use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_NOW};
use nix::unistd::{getegid, geteuid};

use self::layout::{Arena, RawInfo};
pub use self::layout::{BOOL, BYTE_OBJECT, DATA_ARRAY, Info, PROC, Proc, STRING, Value};
pub use self::replies::{DataFn, DoneFn, FoundFn, InfosFn, Reply, SpawnedFn};
pub use self::upcalls::{App, Handler, Upcall};

/// The major and minor versions whose structures are those of `layout`. Any later one could be misread in
/// silence, and 3.1 cannot read our maps of ranks.
const KNOWN_VERSIONS: Range<(u32, u32)> = (3, 2)..(7, 0);

/// A PMIx status code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Status(c_int);

impl Status {
    pub const OK: Self = Self(0);
    pub const BAD_PARAMETER: Self = Self(-27);
    pub const NOT_FOUND: Self = Self(-46);
    pub const UNSUPPORTED: Self = Self(-47);
    pub const DUPLICATE_KEY: Self = Self(-53);
    const UNREACHABLE: Self = Self(-25);
    const LOST_CONNECTION: Self = Self(-61);
    /// Success, and no callback will follow.
    pub const DONE: Self = Self(-157);
    pub const FAILED_TO_LAUNCH: Self = Self(-181);
}

/// An event, with PMIx's own codes for its status and range.
#[derive(Debug, PartialEq)]
pub struct Event {
    pub status: i32,
    pub source: Proc,
    pub range: u8,
    pub infos: Vec<Info>,
}

#[derive(Debug, thiserror::Error)]
pub enum LibraryError {
    #[error(
        "cannot load the PMIx library: {0}; install libpmix, or set MPICTL_PMIX_LIBRARY to its path"
    )]
    Load(String),
    #[error(
        "{name:?} is {version:?}, and mpictl knows versions 3.2 to 6 of PMIx; set MPICTL_PMIX_LIBRARY to the path of one of those"
    )]
    UnknownVersion { name: OsString, version: String },
    #[error("{call} failed with PMIx status {status}")]
    Call { call: &'static str, status: c_int },
}

impl From<libloading::Error> for LibraryError {
    fn from(error: libloading::Error) -> Self {
        Self::Load(error.source().unwrap_or(&error).to_string())
    }
}

/// Reads the major and the minor version from a text such as "OpenPMIx 4.2.2 (PMIx Standard: 4.2, ...)".
fn version_numbers(text: &str) -> (u32, u32) {
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).filter_map(|n| n.parse().ok());
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

type Context = *mut c_void;
type VersionFn = unsafe extern "C" fn() -> *const c_char;
type PostedFn = unsafe extern "C" fn(c_int, *const u8, usize, Context);
type RegisteredFn = unsafe extern "C" fn(c_int, usize, Context);

/// The functions of a loaded libpmix that the sidecar calls.
#[derive(Clone, Copy)]
pub struct Library {
    version: (u32, u32),
    init: unsafe extern "C" fn(*mut *const (), *mut RawInfo, usize) -> c_int,
    register_namespace: unsafe extern "C" fn(
        *const c_char,
        c_int,
        *mut RawInfo,
        usize,
        Option<DoneFn>,
        Context,
    ) -> c_int,
    register_client: unsafe extern "C" fn(
        &Proc,
        libc::uid_t,
        libc::gid_t,
        Context,
        Option<DoneFn>,
        Context,
    ) -> c_int,
    fetch: unsafe extern "C" fn(&Proc, PostedFn, Context) -> c_int,
    deregister_client: unsafe extern "C" fn(&Proc, DoneFn, Context),
    notify: unsafe extern "C" fn(c_int, &Proc, u8, *mut RawInfo, usize, DoneFn, Context) -> c_int,
    /// It returns nothing in PMIx 3.
    handle_events: unsafe extern "C" fn(
        *const c_int,
        usize,
        *mut RawInfo,
        usize,
        upcalls::EventFn,
        RegisteredFn,
        Context,
    ),
}

impl Library {
    /// Loads a library, and checks its version.
    pub fn load(name: &OsStr) -> Result<Self, LibraryError> {
        // SAFETY: the library is the job's own choice and runs as the job's user. The types are
        // those of pmix_server.h, and the functions stay mapped because it is never closed.
        unsafe {
            // Its plugins look for its symbols in the global scope.
            let library =
                mem::ManuallyDrop::new(unix::Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL)?);
            // This comes first, since an unknown version may lack the other functions.
            let get_version: VersionFn = *library.get(c"PMIx_Get_version")?;
            let version = String::from_utf8_lossy(&layout::text(get_version())).into_owned();
            if !KNOWN_VERSIONS.contains(&version_numbers(&version)) {
                return Err(LibraryError::UnknownVersion { name: name.into(), version });
            }
            Ok(Self {
                version: version_numbers(&version),
                init: *library.get(c"PMIx_server_init")?,
                register_namespace: *library.get(c"PMIx_server_register_nspace")?,
                register_client: *library.get(c"PMIx_server_register_client")?,
                fetch: *library.get(c"PMIx_server_dmodex_request")?,
                deregister_client: *library.get(c"PMIx_server_deregister_client")?,
                notify: *library.get(c"PMIx_Notify_event")?,
                handle_events: *library.get(c"PMIx_Register_event_handler")?,
            })
        }
    }

    /// Returns the major and the minor version.
    pub fn version_numbers(&self) -> (u32, u32) {
        self.version
    }

    /// Starts the library's server, which calls `handler` from a thread of its own.
    pub fn serve(&self, settings: &[Info], handler: Handler) -> Result<(), LibraryError> {
        port_guard::arm();
        upcalls::HANDLER.get_or_init(|| handler);
        // The library keeps pointers into some of its settings.
        let mut arena = mem::ManuallyDrop::new(Arena::default());
        let table = arena.keep(upcalls::table().to_vec());
        // SAFETY: the table is longer than any version's, and both arrays live for ever.
        check("PMIx_server_init", unsafe {
            (self.init)(table, arena.infos(settings), settings.len())
        })
    }

    /// Registers a namespace and its local ranks. It waits for the library's thread, so the handler
    /// must not call it.
    pub fn register(
        &self,
        namespace: &str,
        local: &[u32],
        facts: &[Info],
    ) -> Result<(), LibraryError> {
        let (mut arena, whole) = (Arena::default(), Proc::new(namespace, Proc::WILDCARD));
        let (name, infos, none) = (whole.namespace().as_ptr(), arena.infos(facts), ptr::null_mut());
        // SAFETY: with no callback, the call has finished with its arguments when it returns.
        let status = unsafe {
            (self.register_namespace)(name, local.len() as c_int, infos, facts.len(), None, none)
        };
        check("PMIx_server_register_nspace", status)?;
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        local.iter().try_for_each(|rank| {
            let proc = Proc::new(namespace, *rank);
            // SAFETY: as above.
            check("PMIx_server_register_client", unsafe {
                (self.register_client)(&proc, uid, gid, none, None, none)
            })
        })
    }

    /// Has [`Upcall::Disconnected`] made from now on.
    pub fn watch_connections(&self) {
        extern "C" fn registered(_: c_int, _: usize, _: Context) {}
        // PMIx 3 uses the first.
        static CODES: [c_int; 2] = [Status::UNREACHABLE.0, Status::LOST_CONNECTION.0];
        let (handler, none) = (upcalls::lost_connection, ptr::null_mut());
        // SAFETY: the codes live for ever, and there are no infos.
        unsafe {
            (self.handle_events)(
                CODES.as_ptr(),
                CODES.len(),
                ptr::null_mut(),
                0,
                handler,
                registered,
                none,
            )
        };
    }

    /// Makes the library forget a local rank, so that a collective which names it does not wait for it. It
    /// does not wait for the library's thread.
    pub fn forget(&self, proc: Proc) {
        extern "C" fn forgotten(_: c_int, _: Context) {}
        // SAFETY: the library copies `proc` before it returns.
        unsafe { (self.deregister_client)(&proc, forgotten, ptr::null_mut()) };
    }

    /// Gives an event to the local ranks that have a handler for it, now or later.
    pub fn raise(&self, event: &Event) -> Result<(), LibraryError> {
        unsafe extern "C" fn raised(_: c_int, arena: Context) {
            // SAFETY: the library calls this once, with the context that `lend` made.
            unsafe { replies::release(arena) }
        }
        let (Event { status, source, range, infos }, mut arena) = (event, Arena::default());
        let start = arena.infos(infos);
        // SAFETY: the library copies `source`, and the infos live until it calls back.
        check("PMIx_Notify_event", unsafe {
            (self.notify)(*status, source, *range, start, infos.len(), raised, replies::lend(arena))
        })
    }

    /// Asks for a local process's data. [`Upcall::Posted`] follows once the process has posted it.
    pub fn fetch(&self, proc: Proc) -> Result<(), LibraryError> {
        let context = Box::into_raw(Box::new(proc)).cast();
        // SAFETY: the library copies `proc`, and `posted` takes the box back.
        check("PMIx_server_dmodex_request", unsafe {
            (self.fetch)(&proc, upcalls::posted, context)
        })
    }
}

fn check(call: &'static str, status: c_int) -> Result<(), LibraryError> {
    match Status(status) {
        Status::OK | Status::DONE => Ok(()),
        _ => Err(LibraryError::Call { call, status }),
    }
}
