//! Finds which MPI library a program is linked with, from its ELF dynamic segment.
//!
//! Scripts, wrappers and static programs name no library. Only 64-bit files of this machine's byte
//! order are understood. A few small ranges are read, so the size of the program does not matter.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use object::elf::{DT_NEEDED, DT_STRTAB, Dyn64, FileHeader64, PT_DYNAMIC, PT_LOAD};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{NativeEndian, ReadCache, ReadRef, StringTable};

/// The most entries that are read of a table, so that a damaged file cannot take much memory.
const MAX_TABLE_ENTRIES: usize = 1024;

/// Returns the first MPI library that the program needs, such as `libmpi.so.40`.
pub fn mpi_library(program: &Path) -> Option<String> {
    // Opening must not block: anything may have taken the program's place by now, even a pipe.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(program).ok()?;
    needed_libraries(&ReadCache::new(file))?.into_iter().find(|name| is_mpi(name))
}

/// Whether the program is linked with Open MPI 3 or later, whose libraries all have version 40.
pub fn is_open_mpi(program: &Path) -> bool {
    mpi_library(program).is_some_and(|name| name.ends_with(".so.40"))
}

/// Whether this file name is an MPI library's. Not every `libmpi*` is: libmpir does arithmetic.
fn is_mpi(name: &str) -> bool {
    let stem = name.rsplit('/').next().and_then(|file| file.split(['.', '_']).next());
    matches!(stem, Some("libmpi" | "libmpich" | "libmpichfort" | "libmpifort" | "libmpicxx"))
}

/// Lists the file's `DT_NEEDED` names. Like the dynamic loader, this goes by segments, because a
/// stripped program may have no sections.
fn needed_libraries<'a>(file: impl ReadRef<'a>) -> Option<Vec<String>> {
    let header = FileHeader64::<NativeEndian>::parse(file).ok()?;
    let endian = header.endian().ok()?;
    if usize::from(header.e_phnum(endian)) > MAX_TABLE_ENTRIES {
        return None;
    }
    let segments = header.program_headers(endian, file).ok()?;
    let of_type = |wanted| segments.iter().filter(move |segment| segment.p_type(endian) == wanted);

    let (offset, bytes) = of_type(PT_DYNAMIC).next()?.file_range(endian);
    let count = (bytes as usize / size_of::<Dyn64<NativeEndian>>()).min(MAX_TABLE_ENTRIES);
    let entries: &[Dyn64<NativeEndian>] = file.read_slice_at(offset, count).ok()?;
    let with_tag = |tag| entries.iter().filter(move |entry| entry.d_tag(endian) == tag);

    // The string table is given by its address in memory, so find the segment that loads it.
    let address = with_tag(DT_STRTAB).next()?.d_val(endian);
    let start = of_type(PT_LOAD).find_map(|segment| {
        let (offset, bytes) = segment.file_range(endian);
        let within = address.checked_sub(segment.p_vaddr(endian)).filter(|at| *at < bytes)?;
        offset.checked_add(within)
    })?;
    let strings = StringTable::lazy(file, start, file.len().ok()?);
    let names = with_tag(DT_NEEDED).filter_map(|entry| strings.get(entry.val32(endian)?).ok());
    Some(names.map(|name| String::from_utf8_lossy(name).into_owned()).collect())
}

#[cfg(test)]
mod tests {
    use std::io::{self, Cursor, Read, Seek, SeekFrom};

    use super::*;

    fn needed_by(image: &[u8]) -> Option<Vec<String>> {
        needed_libraries(&ReadCache::new(Cursor::new(image)))
    }

    #[test]
    fn little_of_a_large_program_is_read() {
        struct Counted(File, usize);
        impl Read for Counted {
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                self.0.read(buffer).inspect(|count| self.1 += count)
            }
        }
        impl Seek for Counted {
            fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
                self.0.seek(to)
            }
        }
        let file = ReadCache::new(Counted(File::open("/proc/self/exe").unwrap(), 0));
        assert!(needed_libraries(&file).unwrap().iter().any(|name| name.starts_with("libc.")));
        assert!(file.into_inner().1 < 8 << 10);
    }

    #[test]
    fn a_real_program_needs_libc_and_damage_to_it_causes_no_panic() {
        let image = std::fs::read("/bin/true").unwrap();
        assert!(needed_by(&image).unwrap().iter().any(|name| name.starts_with("libc.")));
        assert_eq!(mpi_library(Path::new("/bin/true")), None);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut damaged = image[..random.usize(1024..=image.len())].to_vec();
            let at = random.usize(..1000);
            damaged[at..at + 8].fill(random.choice([0, 0x7f, 0xff]).unwrap());
            needed_by(&damaged);
        }
    }

    #[test]
    fn libraries_are_known_by_their_stems() {
        for name in ["libmpi.so.40", "libmpich.so.12", "libmpi_mpifh.so", "/opt/a.b/libmpi.so"] {
            assert!(is_mpi(name), "{name}");
        }
        assert!(!is_mpi("libmpir.so.23") && !is_mpi("libmpfr.so.6"));
    }
}
