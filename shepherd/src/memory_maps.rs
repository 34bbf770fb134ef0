//! Lists the files that a process has mapped, from `/proc/PID/maps`.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use procfs::FromBufRead;
use procfs::process::{MMPermissions, MMapPath, MemoryMaps};

/// A byte that `procfs` must not see is added to this, the start of Unicode's private use area.
const ESCAPE_BASE: u32 = 0xe000;

/// One mapping of a file.
pub struct MappedFile {
    pub path: PathBuf,
    /// Whether it was mapped with `MAP_SHARED`.
    pub shared: bool,
}

/// Returns the process's mapped files, or none if it is gone or may not be inspected.
pub fn mapped_files(pid: u32) -> Vec<MappedFile> {
    parse(&fs::read(format!("/proc/{pid}/maps")).unwrap_or_default())
}

/// Parses the contents of a `maps` file.
///
/// `procfs` refuses the whole file if one path is not UTF-8. It also takes every path that starts
/// with `/SYSV` for a System V segment, and fails or panics if it is none. The job chooses these
/// paths, so such bytes are escaped before parsing and restored afterwards.
pub fn parse(maps: &[u8]) -> Vec<MappedFile> {
    let escape = |byte: u8| char::from_u32(ESCAPE_BASE + u32::from(byte)).unwrap_or_default();
    let text: String =
        maps.iter().map(|&byte| if byte.is_ascii() { byte.into() } else { escape(byte) }).collect();
    let text = text.replace("/SYSV", &format!("/{}YSV", escape(b'S')));
    let mappings = MemoryMaps::from_buf_read(text.as_bytes()).into_iter().flatten();
    let files = mappings.filter_map(|mapping| {
        let MMapPath::Path(escaped) = mapping.pathname else { return None };
        // The low byte of each character is the original byte, whether or not it was escaped.
        let bytes = escaped.to_str()?.chars().map(|character| character as u8).collect();
        let shared = mapping.perms.contains(MMPermissions::SHARED);
        Some(MappedFile { path: OsString::from_vec(bytes).into(), shared })
    });
    files.collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn odd_paths_come_back_unchanged_and_hide_no_other() {
        let paths: [&[u8]; 5] = [
            b"/dev/shm/\xff (a) b",
            "/voil\u{e0}".as_bytes(),
            b"/SYSV",
            b"/SYSVOL/lib/a.so",
            b"/a",
        ];
        let lines = paths.map(|path| [b"1-2 rw-s 0 00:01 7    ", path, b"\n"].concat());
        let files = parse(&lines.concat());
        assert!(files.iter().map(|file| file.path.as_os_str().as_bytes()).eq(paths));
        assert!(files.iter().all(|file| file.shared));
    }

    #[test]
    fn a_process_has_its_own_program_mapped_privately() {
        let program = std::env::current_exe().unwrap();
        let files = mapped_files(std::process::id());
        assert!(files.iter().any(|file| file.path == program && !file.shared));
    }
}
