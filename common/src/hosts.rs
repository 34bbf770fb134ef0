//! Reads lists of hosts as users and batch systems write them, and gives the order in which ranks
//! land on the hosts.
//!
//! A host is `NAME[:SLOTS]`; an IPv6 address takes brackets when slots follow. A list joins hosts
//! with commas. A file has one on each line, where Open MPI's `slots=N` and `max_slots=N` may follow
//! and `#` or `//` starts a comment. A host has one slot unless it says otherwise, and one with none
//! is left out. Neighbours of the same name add up; a name that comes back later is a further turn.

use std::net::Ipv6Addr;
use std::path::Path;

use mpictl_proto::v1 as pb;

use crate::ids::NodeName;
use crate::spec::MAX_RANKS;
use crate::text_file::{self, FileError};

/// The most entries in a list, once neighbours have been added up.
pub const MAX_HOSTS: usize = 1 << 16;
/// How often a job's ranks may move on to another host, which bounds the size of its plan.
pub const MAX_RUNS: usize = 1 << 17;

/// Why a list of hosts is not valid.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostError {
    #[error("{0:?} is not a host: write NAME, NAME:SLOTS or [IPV6]:SLOTS")]
    Name(String),
    #[error("{0:?} is not a number of slots from 0 to {MAX_RANKS}")]
    Slots(String),
    #[error("{0:?} cannot follow a host: only slots=N and max_slots=N can, each once")]
    Word(String),
    #[error("no host with a slot is named")]
    Empty,
    #[error("the limit is {MAX_HOSTS} hosts and {MAX_RANKS} slots on each")]
    TooMany,
}

/// One entry of a list: a host, and how many ranks it takes in its turn.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Host {
    /// The name as it was written, except that an IPv6 address is in its shortest form.
    pub name: NodeName,
    pub slots: u32,
}

/// A checked list of hosts. It is never empty, every host has a slot, and no two neighbours have
/// the same name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hosts(Vec<Host>);

impl Hosts {
    /// Makes a list. It adds up neighbours of the same name, and drops hosts with no slot.
    pub fn new(hosts: impl IntoIterator<Item = Host>) -> Result<Self, HostError> {
        let mut list = Self(Vec::new());
        hosts.into_iter().try_for_each(|host| list.push(host))?;
        list.filled()
    }

    /// Parses a list such as `a:2,b,[::1]:4`.
    pub fn parse_list(text: &str) -> Result<Self, HostError> {
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        Self::new(items.map(parse_host).collect::<Result<Vec<_>, _>>()?)
    }

    /// Reads a host file.
    pub fn read(path: &Path) -> Result<Self, FileError> {
        Self::read_lines(path, |_, _| ())
    }

    /// Reads a host file. For each line whose host has a slot, `note` is given that host and whether
    /// the line says how many.
    pub fn read_lines(
        path: &Path,
        mut note: impl FnMut(&NodeName, bool),
    ) -> Result<Self, FileError> {
        let mut list = Self(Vec::new());
        for (number, line) in (1..).zip(text_file::read(path)?.lines()) {
            let line = line.split('#').next().unwrap_or_default();
            let line = line.split("//").next().unwrap_or_default().trim();
            if !line.is_empty() {
                let added = parse_line(line).and_then(|(name, slots)| {
                    if slots != Some(0) {
                        note(&name, slots.is_some());
                    }
                    list.push(Host { name, slots: slots.unwrap_or(1) })
                });
                added.map_err(|error| FileError::at(path, number, error))?;
            }
        }
        list.filled().map_err(|error| FileError::new(path, error))
    }

    pub fn as_slice(&self) -> &[Host] {
        &self.0
    }

    /// Counts the slots of all hosts.
    pub fn slots(&self) -> u64 {
        self.0.iter().map(|host| u64::from(host.slots)).sum()
    }

    /// Returns the same hosts with `slots` slots each.
    pub fn with_slots(self, slots: u32) -> Result<Self, HostError> {
        Self::new(self.0.into_iter().map(|host| Host { slots, ..host }))
    }

    /// Converts the list to the form of `Layout.hosts`.
    pub fn runs(&self) -> Vec<pb::HostRun> {
        let run = |host: &Host| pb::HostRun { host: host.name.to_string(), ranks: host.slots };
        self.0.iter().map(run).collect()
    }

    fn push(&mut self, host: Host) -> Result<(), HostError> {
        match self.0.last_mut() {
            _ if host.slots == 0 => {}
            Some(last) if last.name.as_str().eq_ignore_ascii_case(host.name.as_str()) => {
                last.slots = last.slots.saturating_add(host.slots);
            }
            _ => self.0.push(host),
        }
        let over = self.0.len() > MAX_HOSTS || self.0.last().is_some_and(|h| h.slots > MAX_RANKS);
        if over { Err(HostError::TooMany) } else { Ok(()) }
    }

    fn filled(self) -> Result<Self, HostError> {
        if self.0.is_empty() { Err(HostError::Empty) } else { Ok(self) }
    }
}

/// Joins the hosts of several programs into those of one job, which go round exactly once. Each item
/// is a program's hosts and its number of ranks.
pub fn in_sequence(
    programs: impl IntoIterator<Item = (Vec<pb::HostRun>, u32)>,
) -> Result<Vec<pb::HostRun>, HostError> {
    let mut all = Vec::new();
    for (runs, ranks) in programs {
        let dealt = deal(&runs, ranks).take(MAX_HOSTS + 1);
        all.extend(dealt.map(|(index, ranks)| pb::HostRun { ranks, ..runs[index].clone() }));
        if all.len() > MAX_HOSTS {
            return Err(HostError::TooMany);
        }
    }
    Ok(all)
}

/// Distributes `ranks` ranks over `runs` in order, starting again from the first when they run out.
/// Each item is an index into `runs`, and how many of the next ranks go there.
pub fn deal(runs: &[pb::HostRun], ranks: u32) -> impl Iterator<Item = (usize, u32)> {
    runs.iter().enumerate().cycle().scan(ranks, |left, (index, run)| {
        let taken = if runs.len() == 1 { *left } else { run.ranks.min(*left) };
        *left -= taken;
        (taken > 0).then_some((index, taken))
    })
}

fn parse_host(line: &str) -> Result<Host, HostError> {
    parse_line(line).map(|(name, slots)| Host { name, slots: slots.unwrap_or(1) })
}

fn parse_line(line: &str) -> Result<(NodeName, Option<u32>), HostError> {
    let joined = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    let mut words = joined.split_whitespace();
    let (name, mut slots) = parse_name(words.next().unwrap_or_default())?;
    let mut most = None;
    for word in words {
        let (key, value) = word.split_once('=').unwrap_or_default();
        let field = match key.to_ascii_lowercase().as_str() {
            "slots" | "cpu" | "count" if slots.is_none() => &mut slots,
            key if most.is_none() && is_maximum(key) => &mut most,
            // The port is ssh's, which is not used.
            "port" if value.parse::<u16>().is_ok() => continue,
            _ => return Err(HostError::Word(excerpt(word))),
        };
        *field = Some(parse_slots(value)?);
    }
    Ok((name, slots.or(most)))
}

/// Returns whether a key is one of Open MPI's spellings of `max_slots`.
fn is_maximum(key: &str) -> bool {
    matches!(
        key.split_once(['_', '-']),
        Some(("max", "slots" | "cpu" | "count") | ("slots" | "cpu" | "count", "max"))
    )
}

fn parse_name(word: &str) -> Result<(NodeName, Option<u32>), HostError> {
    let bad = || HostError::Name(excerpt(word));
    let address = |text: &str| text.parse::<Ipv6Addr>().map(|address| address.to_string());
    let (name, slots) = if let Some(rest) = word.strip_prefix('[') {
        let (inside, after) = rest.split_once(']').ok_or_else(bad)?;
        let slots = (!after.is_empty()).then(|| after.strip_prefix(':').ok_or_else(bad));
        (address(inside).map_err(|_| bad())?, slots.transpose()?)
    } else if word.matches(':').count() > 1 {
        (address(word).map_err(|_| bad())?, None)
    } else {
        let (name, slots) = word.split_once(':').map_or((word, None), |(a, b)| (a, Some(b)));
        (name.to_owned(), slots)
    };
    Ok((name.parse().map_err(|_| bad())?, slots.map(parse_slots).transpose()?))
}

fn parse_slots(text: &str) -> Result<u32, HostError> {
    let slots = text.parse().ok().filter(|slots| *slots <= MAX_RANKS);
    slots.ok_or_else(|| HostError::Slots(excerpt(text)))
}

fn excerpt(text: &str) -> String {
    text.chars().take(80).collect()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read(bytes: impl AsRef<[u8]>) -> Result<Hosts, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let name = file.path().to_str().unwrap();
        Hosts::read(file.path()).map_err(|error| error.to_string().replace(name, "FILE"))
    }

    fn shown(hosts: Hosts) -> String {
        hosts.0.iter().map(|host| format!("{}*{} ", host.name, host.slots)).collect()
    }

    #[test]
    fn both_dialects_mix_and_only_neighbours_add_up() {
        let file = b"# caf\xe9\n a:2 # note\nA slots = 3\n\nb\tmax-slots=4\nhead slots=0\na\n\
            0:0::1\n[fe80::1]:2\nfe80::2 SLOTS=2 max_slots=8";
        assert_eq!(shown(read(file).unwrap()), "a*5 b*4 a*1 ::1*1 fe80::1*2 fe80::2*2 ");
        let rare = "// note\na cpu=2 port=2222 // note\nb count=3 slots-max=4\nc max_cpu=4";
        assert_eq!(shown(read(rare).unwrap()), "a*2 b*3 c*4 ");
        assert_eq!(shown(Hosts::parse_list("a:2, a,[::1]:3,").unwrap()), "a*3 ::1*3 ");
    }

    #[test]
    fn an_error_names_file_line_and_cause() {
        let many: String = (0..=MAX_HOSTS).map(|number| format!("n{number}\n")).collect();
        for (text, start) in [
            ("a\r\nb:x", "FILE:2: \"x\" is not a number"),
            ("a:-1", "FILE:1: \"-1\" is not a number"),
            ("a:2 slots=2", "FILE:1: \"slots=2\" cannot follow"),
            ("a user=ada", "FILE:1: \"user=ada\" cannot follow"),
            ("a b", "FILE:1: \"b\" cannot follow"),
            ("\n\n[::1", "FILE:3: \"[::1\" is not a host"),
            ("a:1:2", "FILE:1: \"a:1:2\" is not a host"),
            ("ab\n\0", "FILE:2: this is not text"),
            ("# nothing\n", "FILE: no host"),
            ("a:1048576\na", "FILE:2: the limit"),
            (&many, "FILE:65537: the limit"),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.starts_with(start), "{error}");
        }
        assert!(Hosts::read(Path::new("/dev/zero")).unwrap_err().to_string().contains("32 MiB"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_file_reads_the_same_however_it_was_saved(
            lines in vec((0..3, 1..9u32, any::<bool>()), 1..8),
            ending in prop::sample::select(vec!["\n", "\r\n", "\r", " # é\r\n\r\n"]),
            mark in prop::sample::select(vec!["", "\u{feff}"]),
        ) {
            let list: String = lines.iter().map(|(host, slots, _)| format!("n{host}:{slots},")).collect();
            let text = lines.iter().fold(mark.to_owned(), |text, (host, slots, hydra)| {
                format!("{text}n{host}{}{slots}{ending}", if *hydra { ":" } else { "\tslots=" })
            });
            let wide = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{text}").encode_utf16().flat_map(unit).collect();
            for bytes in [wide(u16::to_le_bytes), wide(u16::to_be_bytes), text.clone().into_bytes()] {
                prop_assert_eq!(read(bytes), Ok(Hosts::parse_list(&list).unwrap()));
            }
        }

        #[test]
        fn any_bytes_give_usable_hosts_or_name_the_file(
            bytes in vec(prop::sample::select(&b"a1:[]=#, \n\0\xff\xfe"[..]), 0..12),
        ) {
            match read(bytes) {
                Ok(hosts) => prop_assert_eq!(Hosts::new(hosts.0.clone()), Ok(hosts)),
                Err(error) => prop_assert!(error.starts_with("FILE:")),
            }
        }

        #[test]
        fn ranks_take_the_slots_in_order_and_wrap_around(slots in vec(1..4u32, 1..5), ranks in 1..40u32) {
            let runs: Vec<_> = slots.iter().map(|&ranks| pb::HostRun { ranks, host: "h".into() }).collect();
            let each = |(index, ranks): (usize, u32)| std::iter::repeat_n(index, ranks as usize);
            let expected = slots.into_iter().enumerate().flat_map(each).cycle().take(ranks as usize);
            prop_assert!(deal(&runs, ranks).flat_map(each).eq(expected));
        }
    }
}
