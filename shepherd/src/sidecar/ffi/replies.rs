//! The one answer that each upcall is owed. It may be given from any thread.

use std::ffi::{c_char, c_int, c_void};

use super::Status;
use super::layout::{Arena, Info, Proc, RawInfo, RawPublished};

type Release = unsafe extern "C" fn(*mut c_void);
pub type DoneFn = unsafe extern "C" fn(c_int, *mut c_void);
pub type DataFn = unsafe extern "C" fn(c_int, *const u8, usize, *mut c_void, Release, *mut c_void);
pub type FoundFn = unsafe extern "C" fn(c_int, *mut RawPublished, usize, *mut c_void);
pub type SpawnedFn = unsafe extern "C" fn(c_int, *const c_char, *mut c_void);
pub type InfosFn =
    unsafe extern "C" fn(c_int, *mut RawInfo, usize, *mut c_void, Release, *mut c_void);

/// A callback of the library with its argument. Only an upcall makes one, and answering uses it up.
pub struct Reply<F> {
    pub(super) callback: Option<F>,
    pub(super) context: *mut c_void,
}

// SAFETY: the library's callbacks may be called from any thread, and nothing else uses `context`.
unsafe impl<F> Send for Reply<F> {}

impl Reply<DoneFn> {
    pub fn send(self, status: Status) {
        let Some(callback) = self.callback else { return };
        // SAFETY: this is the callback's one call, with its own context.
        unsafe { callback(status.0, self.context) }
    }
}

impl Reply<DataFn> {
    pub fn send(self, status: Status, data: Vec<u8>) {
        let Some(callback) = self.callback else { return };
        let mut arena = Arena::default();
        let (length, start) = (data.len(), arena.keep(data));
        // SAFETY: as above, and the data lives until the library releases it.
        unsafe { callback(status.0, start, length, self.context, release, lend(arena)) }
    }
}

impl Reply<FoundFn> {
    pub fn send(self, status: Status, found: &[(Proc, Info)]) {
        let Some(callback) = self.callback else { return };
        let mut arena = Arena::default();
        let raw = found.iter().map(|(publisher, info)| arena.published(*publisher, info)).collect();
        // SAFETY: as above, and the library copies the names before it returns.
        unsafe { callback(status.0, arena.keep(raw), found.len(), self.context) }
    }
}

impl Reply<SpawnedFn> {
    pub fn send(self, status: Status, namespace: &str) {
        let Some(callback) = self.callback else { return };
        let whole = Proc::new(namespace, Proc::WILDCARD);
        // SAFETY: as above, and the library copies the name before it returns.
        unsafe { callback(status.0, whole.namespace().as_ptr(), self.context) }
    }
}

impl Reply<InfosFn> {
    pub fn send(self, status: Status, infos: &[Info]) {
        let Some(callback) = self.callback else { return };
        let mut arena = Arena::default();
        let start = arena.infos(infos);
        // SAFETY: as above, and the infos live until the library releases them.
        unsafe { callback(status.0, start, infos.len(), self.context, release, lend(arena)) }
    }
}

/// Gives an arena to the library, which frees it by calling `release`.
pub(super) fn lend(arena: Arena) -> *mut c_void {
    Box::into_raw(Box::new(arena)).cast()
}

pub(super) unsafe extern "C" fn release(arena: *mut c_void) {
    // SAFETY: it came from `lend`, and the library releases it once.
    drop(unsafe { Box::from_raw(arena.cast::<Arena>()) });
}
