//! Programs that the real kernel and loader refuse to start, to stand in for a binary on the wrong host.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::rig::Sandbox;

/// A damaged program, and what a verdict about it must mention.
pub struct Unstartable {
    pub path: PathBuf,
    pub mentions: &'static [&'static str],
}

/// The program asks for versions of glibc that do not exist.
pub fn needing_newer_glibc(sandbox: &Sandbox) -> Unstartable {
    let path = copy(sandbox, "newer", 0o755, |bytes| replace(bytes, b"GLIBC_2.", b"GLIBC_9."));
    Unstartable { path, mentions: &["glibc is too old", "scripts/dist", "glibc 2.17"] }
}

/// The program needs a library that does not exist.
pub fn lacking_a_library(sandbox: &Sandbox) -> Unstartable {
    let path = copy(sandbox, "linked", 0o755, |bytes| replace(bytes, b"libc.so.6", b"libq.so.6"));
    Unstartable { path, mentions: &["lacks a library", "scripts/dist"] }
}

/// The program's ELF header names a machine that nothing emulates.
pub fn for_another_machine(sandbox: &Sandbox) -> Unstartable {
    let path = copy(sandbox, "foreign", 0o755, |bytes| bytes[18..20].fill(0x7f));
    Unstartable { path, mentions: &["another architecture"] }
}

/// Starting the program fails with EACCES, as it does on a noexec mount.
pub fn not_executable(sandbox: &Sandbox) -> Unstartable {
    Unstartable { path: copy(sandbox, "plain", 0o644, |_| {}), mentions: &["noexec"] }
}

fn copy(sandbox: &Sandbox, name: &str, mode: u32, damage: impl FnOnce(&mut [u8])) -> PathBuf {
    let (path, mut bytes) = (sandbox.path(name), fs::read("/bin/true").unwrap());
    damage(&mut bytes);
    fs::write(&path, bytes).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
    path
}

fn replace(bytes: &mut [u8], from: &[u8], to: &[u8]) {
    for at in 0..bytes.len() {
        if bytes[at..].starts_with(from) {
            bytes[at..at + to.len()].copy_from_slice(to);
        }
    }
}
