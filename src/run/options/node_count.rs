//! The value of `--nodes`.

use std::str::FromStr;

use mpictl_common::spec::MAX_RANKS;

#[derive(Debug, Clone, Copy)]
pub enum NodeCount {
    Exactly(u32),
    /// As many as can be had, from the first number to the second.
    Between(u32, u32),
}

impl NodeCount {
    pub fn most(self) -> u32 {
        match self {
            Self::Exactly(most) | Self::Between(_, most) => most,
        }
    }

    /// The fewest nodes of an elastic job. `None` for any other.
    pub fn elastic_minimum(self) -> Option<u32> {
        match self {
            Self::Exactly(_) => None,
            Self::Between(fewest, _) => Some(fewest),
        }
    }
}

impl FromStr for NodeCount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |text: &str| {
            let number = text.parse().ok().filter(|number| (1..=MAX_RANKS).contains(number));
            number.ok_or_else(|| format!("write K or MIN:MAX, with numbers from 1 to {MAX_RANKS}"))
        };
        let Some((fewest, most)) = text.split_once(':') else {
            return number(text).map(Self::Exactly);
        };
        match (number(fewest)?, number(most)?) {
            (fewest, most) if fewest <= most => Ok(Self::Between(fewest, most)),
            _ => Err("MIN must not be above MAX".to_owned()),
        }
    }
}
