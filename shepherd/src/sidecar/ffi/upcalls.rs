//! The functions that the library calls on its own thread. Each copies its arguments, which the
//! library keeps valid for the call, into an [`Upcall`] for the handler.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use bytes::Bytes;

use super::layout::{Info, Proc, RawApp, RawInfo, Value, infos, items, text, texts};
use super::replies::{DataFn, DoneFn, FoundFn, InfosFn, Reply, SpawnedFn};
use super::{Event, Status};

/// Handles each upcall. It must not wait for the library. If it returns an error, the upcall's
/// reply must not be sent.
pub type Handler = Box<dyn Fn(Upcall) -> Result<(), Status> + Send + Sync>;

pub(super) static HANDLER: OnceLock<Handler> = OnceLock::new();

/// A call from the library, with its arguments copied.
pub enum Upcall {
    Connected(Proc),
    Finalized(Proc),
    Aborted(Proc, i32),
    Log(Proc, Vec<Info>, Reply<DoneFn>),
    Fence(Vec<Proc>, Bytes, Reply<DataFn>),
    Connect(Vec<Proc>, Reply<DoneFn>),
    Disconnect(Vec<Proc>, Reply<DoneFn>),
    Group {
        name: Bytes,
        construct: bool,
        members: Vec<Proc>,
        directives: Vec<Info>,
        reply: Reply<InfosFn>,
    },
    Fetch(Proc, Reply<DataFn>),
    Publish(Proc, Vec<Info>, Reply<DoneFn>),
    Lookup(Vec<Bytes>, Vec<Info>, Reply<FoundFn>),
    Unpublish(Vec<Bytes>, Reply<DoneFn>),
    Spawn(Proc, Vec<Info>, Vec<App>, Reply<SpawnedFn>),
    /// A rank has raised an event that reaches beyond this node.
    Raised(Box<Event>),
    /// The library has lost the connection of a rank that had not finalized.
    Disconnected(Proc),
    /// The answer to `Library::fetch`.
    Posted(Proc, Option<Bytes>),
}

/// One program of a spawn.
pub struct App {
    pub command: Bytes,
    pub argv: Vec<Bytes>,
    pub env: Vec<Bytes>,
    pub directory: Bytes,
    pub ranks: i32,
    pub hints: Vec<Info>,
}

type Context = *mut c_void;
type Infos = *const RawInfo;
type Texts = *const *const c_char;

/// Builds the library's table of host functions. The library copies as many slots as its version
/// has, and only the first 28 never move.
pub(super) fn table() -> [*const (); 64] {
    let mut table = [ptr::null(); 64];
    table[..11].copy_from_slice(&[
        connected as *const (),
        finalized as _,
        abort as _,
        fence as _,
        fetch as _,
        publish as _,
        lookup as _,
        unpublish as _,
        spawn as _,
        connect as _,
        disconnect as _,
    ]);
    table[14] = notify as _;
    (table[17], table[19], table[25]) = (log as _, job_control as _, group as _);
    table
}

/// Calls the handler, and returns its error or else `success`.
fn pass(upcall: Upcall, success: Status) -> c_int {
    let outcome = HANDLER.get().map_or(Err(Status::UNSUPPORTED), |handler| handler(upcall));
    outcome.err().unwrap_or(success).0
}

fn reply<F>(callback: Option<F>, context: Context) -> Reply<F> {
    Reply { callback, context }
}

extern "C" fn connected(proc: &Proc, _: Context, _: Option<DoneFn>, _: Context) -> c_int {
    pass(Upcall::Connected(*proc), Status::DONE)
}

extern "C" fn finalized(proc: &Proc, _: Context, _: Option<DoneFn>, _: Context) -> c_int {
    pass(Upcall::Finalized(*proc), Status::DONE)
}

extern "C" fn abort(
    proc: &Proc,
    _: Context,
    code: c_int,
    _: *const c_char,
    _: *const Proc,
    _: usize,
    callback: Option<DoneFn>,
    context: Context,
) -> c_int {
    reply(callback, context).send(Status(pass(Upcall::Aborted(*proc, code), Status::OK)));
    Status::OK.0
}

unsafe extern "C" fn log(
    proc: &Proc,
    data: Infos,
    count: usize,
    _: Infos,
    _: usize,
    callback: Option<DoneFn>,
    context: Context,
) {
    // SAFETY: the library passes an array with its length.
    let data = unsafe { infos(data, count) };
    pass(Upcall::Log(*proc, data, reply(callback, context)), Status::OK);
}

unsafe extern "C" fn fence(
    procs: *const Proc,
    count: usize,
    _: Infos,
    _: usize,
    data: *mut u8,
    length: usize,
    callback: Option<DataFn>,
    context: Context,
) -> c_int {
    // SAFETY: the library passes arrays with their lengths.
    let (procs, copy) = unsafe { (items(procs, count).to_vec(), items(data, length).to_vec()) };
    let status = pass(Upcall::Fence(procs, copy.into(), reply(callback, context)), Status::OK);
    if status == Status::OK.0 {
        // SAFETY: the data of an accepted fence is the host's, and came from malloc.
        unsafe { libc::free(data.cast()) };
    }
    status
}

extern "C" fn fetch(
    proc: &Proc,
    _: Infos,
    _: usize,
    callback: Option<DataFn>,
    context: Context,
) -> c_int {
    pass(Upcall::Fetch(*proc, reply(callback, context)), Status::OK)
}

unsafe extern "C" fn publish(
    proc: &Proc,
    data: Infos,
    count: usize,
    callback: Option<DoneFn>,
    context: Context,
) -> c_int {
    // SAFETY: the library passes an array with its length.
    let data = unsafe { infos(data, count) };
    pass(Upcall::Publish(*proc, data, reply(callback, context)), Status::OK)
}

unsafe extern "C" fn lookup(
    _: &Proc,
    keys: Texts,
    directives: Infos,
    count: usize,
    callback: Option<FoundFn>,
    context: Context,
) -> c_int {
    // SAFETY: the library passes a list of strings, and an array with its length.
    let (keys, directives) = unsafe { (texts(keys), infos(directives, count)) };
    pass(Upcall::Lookup(keys, directives, reply(callback, context)), Status::OK)
}

unsafe extern "C" fn unpublish(
    _: &Proc,
    keys: Texts,
    _: Infos,
    _: usize,
    callback: Option<DoneFn>,
    context: Context,
) -> c_int {
    // SAFETY: the library passes a list of strings.
    let keys = unsafe { texts(keys) };
    pass(Upcall::Unpublish(keys, reply(callback, context)), Status::OK)
}

unsafe extern "C" fn spawn(
    parent: &Proc,
    hints: Infos,
    hint_count: usize,
    apps: *const RawApp,
    count: usize,
    callback: Option<SpawnedFn>,
    context: Context,
) -> c_int {
    // SAFETY: the library passes arrays with their lengths, and apps that it has filled in.
    let (hints, apps) = unsafe {
        let owned = |app: &RawApp| App {
            command: text(app.command),
            argv: texts(app.argv),
            env: texts(app.env),
            directory: text(app.directory),
            ranks: app.ranks,
            hints: infos(app.infos, app.info_count),
        };
        (infos(hints, hint_count), items(apps, count).iter().map(owned).collect())
    };
    pass(Upcall::Spawn(*parent, hints, apps, reply(callback, context)), Status::OK)
}

unsafe extern "C" fn connect(
    procs: *const Proc,
    count: usize,
    _: Infos,
    _: usize,
    callback: Option<DoneFn>,
    context: Context,
) -> c_int {
    // SAFETY: the library passes an array with its length.
    let procs = unsafe { items(procs, count) }.to_vec();
    pass(Upcall::Connect(procs, reply(callback, context)), Status::OK)
}

unsafe extern "C" fn disconnect(
    procs: *const Proc,
    count: usize,
    _: Infos,
    _: usize,
    callback: Option<DoneFn>,
    context: Context,
) -> c_int {
    // SAFETY: the library passes an array with its length.
    let procs = unsafe { items(procs, count) }.to_vec();
    pass(Upcall::Disconnect(procs, reply(callback, context)), Status::OK)
}

unsafe extern "C" fn notify(
    status: c_int,
    source: &Proc,
    range: u8,
    data: Infos,
    count: usize,
    _: Option<DoneFn>,
    _: Context,
) -> c_int {
    // SAFETY: the library passes an array with its length.
    let infos = unsafe { infos(data, count) };
    let event = Event { status, source: *source, range, infos };
    pass(Upcall::Raised(event.into()), Status::DONE)
}

/// What an event's handler calls when it has finished.
type HandledFn = unsafe extern "C" fn(c_int, Infos, usize, Option<DoneFn>, Context, Context);
pub(super) type EventFn = unsafe extern "C" fn(
    usize,
    c_int,
    *const Proc,
    Infos,
    usize,
    Infos,
    usize,
    Option<HandledFn>,
    Context,
);

/// Handles the event of a lost connection. Where several were lost at once, the infos name the others.
pub(super) unsafe extern "C" fn lost_connection(
    _: usize,
    _: c_int,
    source: *const Proc,
    data: Infos,
    count: usize,
    _: Infos,
    _: usize,
    handled: Option<HandledFn>,
    context: Context,
) {
    // SAFETY: the library passes a process or null, and an array with its length.
    let (source, infos) = unsafe { (source.as_ref().copied(), infos(data, count)) };
    let others = infos.into_iter().filter_map(|(_, value)| match value {
        Value::Proc(proc) => Some(*proc),
        _ => None,
    });
    for proc in source.into_iter().chain(others) {
        pass(Upcall::Disconnected(proc), Status::OK);
    }
    if let Some(handled) = handled {
        // SAFETY: this is the callback's one call, with its own context and no results.
        unsafe { handled(Status::OK.0, ptr::null(), 0, None, ptr::null_mut(), context) };
    }
}

/// Refuses the request. The slot must still be filled, or the library does not remove the files
/// that ranks ask it to.
extern "C" fn job_control(
    _: *const Proc,
    _: *const Proc,
    _: usize,
    _: Infos,
    _: usize,
    _: Option<InfosFn>,
    _: Context,
) -> c_int {
    Status::UNSUPPORTED.0
}

unsafe extern "C" fn group(
    operation: c_int,
    name: *const c_char,
    procs: *const Proc,
    count: usize,
    directives: Infos,
    directive_count: usize,
    callback: Option<InfosFn>,
    context: Context,
) -> c_int {
    // SAFETY: the library passes a string, and arrays with their lengths.
    let (name, members, directives) =
        unsafe { (text(name), items(procs, count).to_vec(), infos(directives, directive_count)) };
    let (construct, reply) = (operation == 0, reply(callback, context));
    pass(Upcall::Group { name, construct, members, directives, reply }, Status::OK)
}

pub(super) unsafe extern "C" fn posted(
    status: c_int,
    data: *const u8,
    length: usize,
    proc: Context,
) {
    // SAFETY: `Library::fetch` gave up this box, and the data is valid for the call.
    let (proc, data) =
        unsafe { (Box::from_raw(proc.cast::<Proc>()), items(data, length).to_vec()) };
    pass(Upcall::Posted(*proc, (status == Status::OK.0).then(|| data.into())), Status::OK);
}
