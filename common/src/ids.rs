//! The names of jobs, attempts, nodes, users and processes. Each is checked once, where it enters
//! the program.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use mpictl_proto::v1 as pb;

/// Text that is not the kind of name that was needed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a {kind}: {rule}")]
pub struct NameError {
    text: String,
    kind: &'static str,
    rule: &'static str,
}

impl NameError {
    fn new(text: &str, kind: &'static str, rule: &'static str) -> Self {
        Self { text: text.chars().take(80).collect(), kind, rule }
    }
}

impl From<NameError> for tonic::Status {
    fn from(error: NameError) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

/// A job's id, which is twelve random base-32 digits. It is safe in a path, and its 60 bits never
/// repeat in practice.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId([u8; 12]);

impl JobId {
    /// Crockford's alphabet, which leaves out the letters that are read as digits.
    const DIGITS: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";

    pub fn random() -> Result<Self, getrandom::Error> {
        getrandom::u64().map(Self::from_bits)
    }

    /// Makes an id from the low 60 bits of a number.
    pub fn from_bits(bits: u64) -> Self {
        Self(std::array::from_fn(|place| Self::DIGITS[(bits >> (5 * (11 - place))) as usize % 32]))
    }

    /// The id of this array's member with this index. It is this id as a number, plus `index + 1` times an
    /// odd constant, so no two members share one.
    pub fn member(self, index: u32) -> Self {
        let value = |digit: &u8| Self::DIGITS.iter().position(|it| it == digit).unwrap_or(0) as u64;
        let bits = self.0.iter().fold(0, |bits: u64, digit| bits << 5 | value(digit));
        let offset = (u64::from(index) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self::from_bits(bits.wrapping_add(offset))
    }

    /// Splits a name such as `ARRAY_3` into the array's part and the member's index, if it has one.
    pub fn split_member(name: &str) -> (&str, Option<u32>) {
        let member = name.trim().rsplit_once('_').and_then(|(id, it)| Some((id, it.parse().ok()?)));
        member.map_or((name, None), |(array, index)| (array, Some(index)))
    }

    /// Whether an id could start with this text, which must be in lower case.
    pub fn is_prefix(text: &str) -> bool {
        (1..=12).contains(&text.len()) && text.bytes().all(|digit| Self::DIGITS.contains(&digit))
    }
}

impl FromStr for JobId {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        <[u8; 12]>::try_from(text.trim().to_ascii_lowercase().as_bytes())
            .ok()
            .filter(|digits| digits.iter().all(|digit| Self::DIGITS.contains(digit)))
            .map(Self)
            .ok_or_else(|| NameError::new(text, "job id", "`mpictl status` lists the ids"))
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&String::from_utf8_lossy(&self.0))
    }
}

impl fmt::Debug for JobId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// Defines a name that is safe in a path, a certificate and a terminal, and sorts n2 before n10.
macro_rules! name {
    ($(#[$doc:meta])* $type:ident, $kind:literal, $marks:literal, $rule:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, Hash)]
        pub struct $type(Arc<str>);

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $type {
            type Err = NameError;

            fn from_str(text: &str) -> Result<Self, NameError> {
                let allowed = |c: char| c.is_ascii_alphanumeric() || $marks.contains(c);
                let valid = (1..=253).contains(&text.len()) && text.chars().all(allowed);
                if valid && !text.starts_with(['.', '-']) {
                    Ok(Self(text.into()))
                } else {
                    Err(NameError::new(text, $kind, $rule))
                }
            }
        }

        impl Ord for $type {
            fn cmp(&self, other: &Self) -> Ordering {
                natord::compare(&self.0, &other.0).then_with(|| self.0.cmp(&other.0))
            }
        }

        impl PartialOrd for $type {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(&self.0)
            }
        }
    };
}

name!(
    /// An agent's name, unique within its cluster.
    NodeName, "node name", "._-:",
    "use 1 to 253 letters, digits and . _ - : with no . or - first"
);
name!(
    /// A user's name, which is also the Unix account that a standing cluster runs their ranks as.
    UserName, "user name", "._-@$",
    "use 1 to 253 letters, digits and . _ - @ $ with no . or - first"
);

/// Names one attempt of a job. A node has at most one share of an attempt, so on a node this also
/// names the share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AttemptId {
    pub job: JobId,
    pub attempt: u32,
}

#[deprecated(since = "0.2.0", note = "renamed to `AttemptId`")]
pub type ShareId = AttemptId;

impl TryFrom<&pb::ShareId> for AttemptId {
    type Error = NameError;

    fn try_from(id: &pb::ShareId) -> Result<Self, NameError> {
        Ok(Self { job: id.job.parse()?, attempt: id.attempt })
    }
}

impl From<AttemptId> for pb::ShareId {
    fn from(id: AttemptId) -> Self {
        Self { job: id.job.to_string(), attempt: id.attempt }
    }
}

/// Writes `JOB.ATTEMPT`, which is safe as a file name.
impl fmt::Display for AttemptId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.job, self.attempt)
    }
}

impl FromStr for AttemptId {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let parse = |(job, attempt): (&str, &str)| {
            Some(Self { job: job.parse().ok()?, attempt: attempt.parse().ok()? })
        };
        text.split_once('.')
            .and_then(parse)
            .ok_or_else(|| NameError::new(text, "share id", "write JOB.ATTEMPT"))
    }
}

/// Names a process within an attempt. It is written `R` in world 0 and `W.R` in a spawned world.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProcessId {
    pub world: u32,
    pub rank: u32,
}

impl From<pb::Process> for ProcessId {
    fn from(process: pb::Process) -> Self {
        Self { world: process.world, rank: process.rank }
    }
}

/// Reads an absent message as rank 0 of world 0, since protobuf treats it as a message of zeros.
impl From<Option<pb::Process>> for ProcessId {
    fn from(process: Option<pb::Process>) -> Self {
        process.unwrap_or_default().into()
    }
}

impl From<ProcessId> for pb::Process {
    fn from(process: ProcessId) -> Self {
        Self { world: process.world, rank: process.rank }
    }
}

impl fmt::Display for ProcessId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.world {
            0 => write!(formatter, "{}", self.rank),
            world => write!(formatter, "{world}.{}", self.rank),
        }
    }
}

impl FromStr for ProcessId {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let (world, rank) = text.split_once('.').unwrap_or(("0", text));
        match (world.parse(), rank.parse()) {
            (Ok(world), Ok(rank)) => Ok(Self { world, rank }),
            _ => Err(NameError::new(text, "rank", "write RANK or WORLD.RANK")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn job_ids_read_back_in_any_letter_case() {
        let id = JobId::from_bits(0x0123_4567_89ab_cdef);
        assert_eq!(id.to_string().to_uppercase().parse(), Ok(id));
        assert!("../../../etc".parse::<JobId>().is_err());
    }

    #[test]
    fn a_members_id_never_changes() {
        assert_eq!(JobId::from_bits(1).member(0), JobId::from_bits(0x9e37_79b9_7f4a_7c16));
    }

    #[test]
    fn names_sort_naturally_and_are_safe_in_paths() {
        let mut names: Vec<NodeName> = ["n10", "n2", "n1"].map(|n| n.parse().unwrap()).into();
        names.sort();
        assert_eq!(names.iter().map(NodeName::as_str).collect::<Vec<_>>(), ["n1", "n2", "n10"]);
        for bad in ["", "..", "a/b", "a b", "-a", "a\n"] {
            assert!(bad.parse::<NodeName>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn only_spawned_processes_show_their_world() {
        for text in ["3", "2.7"] {
            assert_eq!(text.parse::<ProcessId>().unwrap().to_string(), text);
        }
    }
}
