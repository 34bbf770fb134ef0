//! Reads the values of `--map-by`, `--rank-by`, `--bind-to` and `--cpu-set`, in the forms of both
//! launchers. As in Open MPI, a word may have any letter case and may be shortened.

use std::path::Path;

use mpictl_common::hosts::Hosts;
use mpictl_common::spec::MAX_DEVICES_PER_RANK;
use mpictl_proto::v1::{self as pb, CpuUnit, Overload};

use super::rank_file::RankFile;
use super::{BindTo, MapBy, Placement, RankBy};
use crate::mpiexec::values::{count, set_for_all};

/// The names of the units, and whether only Open MPI has each.
const UNITS: &[(&str, (CpuUnit, bool))] = &[
    ("core", (CpuUnit::Core, false)),
    ("hwthread", (CpuUnit::Thread, false)),
    ("socket", (CpuUnit::Socket, false)),
    ("numa", (CpuUnit::Numa, false)),
    ("package", (CpuUnit::Socket, true)),
    ("thread", (CpuUnit::Thread, true)),
    ("l1cache", (CpuUnit::L1, false)),
    ("l2cache", (CpuUnit::L2, false)),
    ("l3cache", (CpuUnit::L3, false)),
    ("l1dcache", (CpuUnit::L1, false)),
    ("l2dcache", (CpuUnit::L2, false)),
    ("l3dcache", (CpuUnit::L3, false)),
    ("l1ucache", (CpuUnit::L1, false)),
    ("l2ucache", (CpuUnit::L2, false)),
    ("l3ucache", (CpuUnit::L3, false)),
    ("machine", (CpuUnit::Node, false)),
    ("board", (CpuUnit::Node, true)),
];

/// The units, as a refusal lists them.
const UNIT_NAMES: &str = "hwthread, core, l1cache, l2cache, l3cache, numa, socket or package";

/// Whether `word` is `name`, or the start of it.
fn means(word: &str, name: &str) -> bool {
    !word.is_empty() && name.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word))
}

/// Returns what follows `name=` in a modifier such as `PE=2`.
fn value_of<'a>(word: &'a str, name: &str) -> Option<&'a str> {
    word.split_once('=').filter(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

/// Parses `N`, `N-M` or `*` as a range of units.
pub fn range(text: &str, unit: CpuUnit) -> Result<pb::UnitRange, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        _ if text == "*" => Ok(pb::UnitRange { unit: unit.into(), first: 0, last: None }),
        (Ok(first), Ok(last)) if first <= last => {
            Ok(pb::UnitRange { unit: unit.into(), first, last: Some(last) })
        }
        _ => Err(format!("{text:?} is not a number or a range such as 2-5")),
    }
}

impl Placement {
    /// Reads the value of `--map-by`.
    pub fn read_map_by(&mut self, text: &str) -> Result<(), String> {
        let mut words = text.split(':').peekable();
        let word = words.next_if(|word| !word.contains('=')).unwrap_or_default();
        let map_by = match word {
            "" => None,
            _ if means(word, "slot") => Some(MapBy::Slot),
            _ if means(word, "node") => Some(MapBy::Node),
            _ if means(word, "sequential") => Some(MapBy::Sequence),
            _ if word.eq_ignore_ascii_case("ppr") => {
                let (Some(each), Some(unit)) = (words.next(), words.next()) else {
                    return Err("write ppr:N:UNIT, as in ppr:2:socket".into());
                };
                let unit =
                    if means(unit, "node") { CpuUnit::Node } else { self.unit(unit, "node, ")? };
                Some(MapBy::PerUnit(count(each)?, unit))
            }
            _ if means(word, "rankfile") => {
                self.rank_file.get_or_insert_default();
                None
            }
            _ => {
                let unit = self.unit(word, "slot, node, seq, ppr:N:UNIT, ")?;
                Some(match words.next_if(|word| word.starts_with(|c: char| c.is_ascii_digit())) {
                    Some(size) => MapBy::Groups(unit, count(size)?),
                    None => MapBy::Unit(unit),
                })
            }
        };
        self.has_open_mpi_value |= !matches!(map_by, Some(MapBy::Unit(_) | MapBy::Groups(..)));
        map_by.map_or(Ok(()), |map_by| self.map(map_by))?;
        // Open MPI 4 also joins modifiers with commas. Two of them have values that may hold one.
        for part in words {
            self.has_open_mpi_value = true;
            if let Some(list) = value_of(part, "pe-list") {
                self.read_cpu_set(list)?;
            } else if let Some(path) = value_of(part, "file") {
                self.read_map_file(Path::new(path))?;
            } else {
                part.split(',').try_for_each(|word| self.read_map_modifier(word))?;
            }
        }
        Ok(())
    }

    /// Sets the mapping. It holds for all programs, so a second one must be the same.
    pub fn map(&mut self, map_by: MapBy) -> Result<(), String> {
        set_for_all(&mut self.map_by, map_by)
    }

    fn read_map_file(&mut self, path: &Path) -> Result<(), String> {
        if self.map_by != Some(MapBy::Sequence) {
            self.rank_file = Some(RankFile::read(path)?);
            return Ok(());
        }
        self.host_lines.clear();
        self.host_files.clear();
        self.read_host_file(path).map(drop)
    }

    /// Reads a host file, and notes what Open MPI's rules need to know of its lines.
    pub fn read_host_file(&mut self, path: &Path) -> Result<Hosts, String> {
        // Each program of a line may name the same file.
        let is_new = self.host_files.insert(path.into());
        let note = |name: &_, has_slots| {
            self.host_lines.extend(is_new.then(|| (Clone::clone(name), has_slots)))
        };
        Hosts::read_lines(path, note).map_err(|error| error.to_string())
    }

    fn read_map_modifier(&mut self, word: &str) -> Result<(), String> {
        if let Some(width) = value_of(word, "pe") {
            return set_for_all(&mut self.width, count(width)?);
        }
        match word {
            _ if means(word, "span") => self.span = true,
            _ if means(word, "oversubscribe") => self.oversubscribe = Some(true),
            _ if means(word, "nooversubscribe") => self.oversubscribe = Some(false),
            _ if means(word, "hwtcpus") => self.threads_are_cpus = true,
            _ if means(word, "corecpus") => self.threads_are_cpus = false,
            _ if means(word, "ordered") => self.ordered = true,
            _ if means(word, "noinherit") => {}
            _ if means(word, "inherit") => {
                return Err("spawned ranks are not bound: leave out INHERIT".into());
            }
            _ if means(word, "nolocal") => {
                return Err("leave out NOLOCAL, and name the other hosts with --host".into());
            }
            _ => {
                return Err(format!(
                    "{word:?} is not one of PE=N, SPAN, OVERSUBSCRIBE, NOOVERSUBSCRIBE, HWTCPUS, \
                     CORECPUS, PE-LIST=A,B, ORDERED or FILE=PATH"
                ));
            }
        }
        Ok(())
    }

    /// Reads the value of `--rank-by`.
    pub fn read_rank_by(&mut self, text: &str) -> Result<(), String> {
        let mut words = text.split([':', ',']).peekable();
        let is_modifier = |word: &str| means(word, "fill") || means(word, "span");
        let word = words.next_if(|word| means(word, "slot") || !is_modifier(word));
        let mut rank_by = match word {
            Some(word) if means(word, "slot") => RankBy::Slot,
            Some(word) if means(word, "node") => RankBy::Node,
            _ => {
                let unit = word.map(|word| self.unit(word, "slot, node, fill, span, "));
                RankBy::Unit { unit: unit.transpose()?, fill: false, span: false }
            }
        };
        for word in words {
            if !is_modifier(word) {
                return Err(format!("{word:?} is not one of SPAN or FILL"));
            }
            if let RankBy::Unit { fill, span, .. } = &mut rank_by {
                (*fill, *span) = (means(word, "fill"), means(word, "span"));
            }
        }
        self.rank_by = Some(rank_by);
        Ok(())
    }

    /// Reads the value of `--bind-to`.
    pub fn read_bind_to(&mut self, text: &str) -> Result<(), String> {
        let (word, rest) = text.split_once(':').unwrap_or((text, ""));
        if word.eq_ignore_ascii_case("user") {
            self.bind_to =
                Some(BindTo::Lists(rest.split(',').map(user_list).collect::<Result<_, _>>()?));
            return Ok(());
        }
        let mut words = rest.split([':', ',']).filter(|word| !word.is_empty()).peekable();
        let each = words.next_if(|word| word.starts_with(|c: char| c.is_ascii_digit()));
        let each = each.map(count).transpose();
        self.bind_to = match word.to_ascii_lowercase().as_str() {
            "" if !rest.is_empty() => None,
            "cpu-list" | "cpulist" | "slot" => {
                self.has_open_mpi_value = true;
                None
            }
            "rr" => Some(BindTo::Unit(CpuUnit::Numbered, each?)),
            _ if means(word, "none") => Some(BindTo::None),
            _ => match self.unit(word, "none, rr, user:LIST, ")? {
                CpuUnit::Node => Some(BindTo::None),
                unit => Some(BindTo::Unit(unit, each?)),
            },
        };
        for word in words {
            self.has_open_mpi_value = true;
            match word {
                _ if means(word, "overload-allowed") => self.overload = Some(Overload::Share),
                _ if means(word, "no-overload") => self.overload = Some(Overload::Refuse),
                _ if means(word, "ordered") => self.ordered = true,
                _ if means(word, "report") => self.report_bindings = true,
                _ if means(word, "if-supported") => {}
                _ => {
                    return Err(format!(
                        "{word:?} is not a number, or one of overload-allowed, no-overload, \
                         if-supported or ordered"
                    ));
                }
            }
        }
        Ok(())
    }

    /// Reads the value of `--cpu-set`, such as `0,2-5`.
    pub fn read_cpu_set(&mut self, text: &str) -> Result<(), String> {
        let mut set = Vec::new();
        for item in text.split(',') {
            let pb::UnitRange { first, last, .. } = range(item, CpuUnit::Core)?;
            let last = last.filter(|last| *last < MAX_DEVICES_PER_RANK);
            let last = last.ok_or(format!("CPUs are numbered below {MAX_DEVICES_PER_RANK}"))?;
            set.extend(first..=last);
            if set.len() > MAX_DEVICES_PER_RANK as usize {
                return Err(format!("a set holds at most {MAX_DEVICES_PER_RANK} CPUs"));
            }
        }
        set_for_all(&mut self.cpu_set, set)
    }

    /// Reads the name of a unit. `others` lists the other words that the option takes.
    fn unit(&mut self, word: &str, others: &str) -> Result<CpuUnit, String> {
        let Some((_, (unit, is_open_mpis))) = UNITS.iter().find(|(name, _)| means(word, name))
        else {
            let is_device = ["dist", "pci", "gpu", "ib", "en", "eth", "hfi", "hsn"]
                .iter()
                .any(|device| word.to_ascii_lowercase().starts_with(device));
            return Err(match is_device {
                true => "devices are not supported: write numa, or list the CPUs that are near \
                         each device with -bind-to user:0-3,4-7"
                    .into(),
                false => format!("{word:?} is not one of {others}{UNIT_NAMES}"),
            });
        };
        self.has_open_mpi_value |= is_open_mpis;
        Ok(*unit)
    }
}

/// Parses the CPUs of one rank in Hydra's `user:`, such as `0+2-3`.
fn user_list(text: &str) -> Result<pb::CpuList, String> {
    let path = |item| range(item, CpuUnit::Numbered).map(|step| pb::CpuPath { steps: vec![step] });
    Ok(pb::CpuList { paths: text.split('+').map(path).collect::<Result<_, _>>()? })
}
