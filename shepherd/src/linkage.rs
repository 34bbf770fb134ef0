//! Whether a program is linked with an MPI library, as its ELF dynamic section tells. Scripts,
//! wrappers and static programs tell nothing, and only 64-bit files of our byte order are read.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

const MAGIC: &[u8] =
    if cfg!(target_endian = "little") { b"\x7fELF\x02\x01" } else { b"\x7fELF\x02\x02" };
const SEGMENT_BYTES: usize = 56;
const ENTRY_BYTES: usize = 16;
const DT_NEEDED: u64 = 1;
const DT_STRTAB: u64 = 5;
/// What lies beyond this in a table is not read.
const MAX_TABLE_BYTES: u64 = 16 << 10;
const MAX_NAME_BYTES: u64 = 256;

/// The first MPI library that the program needs, such as `libmpi.so.40`.
pub fn mpi_library(program: &Path) -> Option<String> {
    // By now anything may have taken the program's place, a pipe included.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(program).ok()?;
    let read = |offset, length: u64| {
        let mut bytes = vec![0; length.min(MAX_TABLE_BYTES) as usize];
        let length = file.read_at(&mut bytes, offset).ok()?;
        bytes.truncate(length);
        Some(bytes)
    };
    needed(read)?.into_iter().find(|name| is_mpi(name))
}

/// Not every `libmpi*`: libmpir does arithmetic.
fn is_mpi(name: &str) -> bool {
    let stem = name.rsplit('/').next().and_then(|file| file.split(['.', '_']).next());
    matches!(stem, Some("libmpi" | "libmpich" | "libmpichfort" | "libmpifort" | "libmpicxx"))
}

struct Segment {
    kind: u32,
    offset: u64,
    address: u64,
    length: u64,
}

/// `read` takes an offset and a length, and may give less.
fn needed(read: impl Fn(u64, u64) -> Option<Vec<u8>>) -> Option<Vec<String>> {
    let header = read(0, 64).filter(|header| header.starts_with(MAGIC))?;
    let count = u16::from_ne_bytes(field(&header, 56)?);
    let table = read(word(&header, 32)?, u64::from(count) * SEGMENT_BYTES as u64)?;
    let segment = |bytes| {
        let kind = u32::from_ne_bytes(field(bytes, 0)?);
        let [offset, address, length] = [word(bytes, 8)?, word(bytes, 16)?, word(bytes, 32)?];
        Some(Segment { kind, offset, address, length })
    };
    let segments: Vec<_> = table.chunks(SEGMENT_BYTES).filter_map(segment).collect();

    let dynamic = segments.iter().find(|segment| segment.kind == libc::PT_DYNAMIC)?;
    let dynamic = read(dynamic.offset, dynamic.length)?;
    let values = |tag| {
        let entries = dynamic.chunks(ENTRY_BYTES).filter(move |entry| word(entry, 0) == Some(tag));
        entries.filter_map(|entry| word(entry, 8))
    };
    let address = values(DT_STRTAB).next()?;
    let strings = segments.iter().filter(|it| it.kind == libc::PT_LOAD).find_map(|segment| {
        let within = address.checked_sub(segment.address).filter(|at| *at < segment.length)?;
        segment.offset.checked_add(within)
    })?;
    let name = |at| {
        let bytes = read(strings.checked_add(at)?, MAX_NAME_BYTES)?;
        Some(String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next()?).into_owned())
    };
    Some(values(DT_NEEDED).filter_map(name).collect())
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn word(bytes: &[u8], at: usize) -> Option<u64> {
    field(bytes, at).map(u64::from_ne_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn needed_by(image: &[u8]) -> Option<Vec<String>> {
        needed(|offset, length| {
            Some(image.get(offset as usize..)?.iter().take(length as usize).copied().collect())
        })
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
