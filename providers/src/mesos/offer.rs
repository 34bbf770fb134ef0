//! An offer, and the cutting of a task's resources from it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use mpictl_common::units::Size;
use serde_json::{Value, json};

use super::event::{id, list, text};

const NAMES: [&str; 3] = ["cpus", "mem", "gpus"];

/// Amounts of CPUs, MiB and GPUs. They are in thousandths, which is Mesos's own precision.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Amounts(pub [u64; 3]);

/// A Mesos agent. Everywhere else in mpictl, "agent" means one of ours.
#[derive(Debug, Default)]
pub struct Machine {
    pub id: String,
    pub host: String,
    /// The values are in the notation of `--attributes`, which is the one that constraints read.
    pub attributes: BTreeMap<String, String>,
}

#[derive(Debug, Clone)]
pub struct Offer {
    pub id: String,
    pub role: String,
    pub machine: Arc<Machine>,
    /// The offer's resources. Reserved ones come first, which leaves the rest to frameworks that
    /// have no reservation.
    pieces: Vec<Piece>,
}

#[derive(Debug, Clone)]
struct Piece {
    /// An index into `NAMES`.
    kind: usize,
    left: u64,
    /// The resource as it was offered, since a task must repeat its role and its reservations
    /// exactly.
    resource: Value,
}

impl Amounts {
    pub fn new(cpus: u32, memory: Size, gpus: u32) -> Self {
        Self([cpus.into(), memory.0.div_ceil(1 << 20), gpus.into()].map(|whole| whole * 1000))
    }

    pub fn cpus(self) -> u64 {
        self.0[0] / 1000
    }

    pub fn memory(self) -> Size {
        Size((self.0[1] / 1000).saturating_mul(1 << 20))
    }

    pub fn gpus(self) -> u64 {
        self.0[2] / 1000
    }

    pub fn less(self, other: Self) -> Self {
        Self(std::array::from_fn(|kind| self.0[kind].saturating_sub(other.0[kind])))
    }

    /// Returns how many thousandths of `need` this holds.
    pub fn covers(self, need: Self) -> u64 {
        let share = |(have, need): (u64, u64)| have.saturating_mul(1000).checked_div(need);
        self.0.into_iter().zip(need.0).filter_map(share).min().unwrap_or(u64::MAX)
    }
}

impl fmt::Display for Amounts {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted = |kind: usize, noun: &str| {
            let plural = if self.0[kind] == 1000 { "" } else { "s" };
            format!("{} {noun}{plural}", self.0[kind] as f64 / 1000.0)
        };
        let gpus = if self.0[2] > 0 { format!(", {}", counted(2, "GPU")) } else { String::new() };
        write!(formatter, "{}{gpus} and {}", counted(0, "CPU"), self.memory())
    }
}

impl Machine {
    pub fn attribute(&self, key: &str) -> Option<&str> {
        let host = matches!(key, "host" | "hostname").then_some(self.host.as_str());
        self.attributes.get(key).map(String::as_str).or(host)
    }
}

impl Offer {
    pub fn parse(offer: &Value) -> Option<Self> {
        let mut pieces: Vec<Piece> = list(&offer["resources"]).filter_map(Piece::parse).collect();
        pieces.sort_by_key(|piece| !piece.is_reserved());
        let machine = Machine {
            id: id(&offer["agent_id"])?,
            host: text(&offer["hostname"]),
            attributes: list(&offer["attributes"]).filter_map(attribute).collect(),
        };
        let role = text(&offer["allocation_info"]["role"]);
        Some(Self { id: id(&offer["id"])?, role, machine: machine.into(), pieces })
    }

    pub fn free(&self) -> Amounts {
        let mut free = [0u64; 3];
        for Piece { kind, left, .. } in &self.pieces {
            free[*kind] = free[*kind].saturating_add(*left);
        }
        Amounts(free)
    }

    /// Takes `need`, which must be free, and returns it as the resources of a task.
    pub fn cut(&mut self, Amounts(mut need): Amounts) -> Vec<Value> {
        let cut = |piece: &mut Piece| {
            let taken = Some(piece.left.min(need[piece.kind])).filter(|taken| *taken > 0)?;
            piece.left -= taken;
            need[piece.kind] -= taken;
            let mut resource = piece.resource.clone();
            resource["scalar"] = json!({ "value": taken as f64 / 1000.0 });
            Some(resource)
        };
        self.pieces.iter_mut().filter_map(cut).collect()
    }
}

impl Piece {
    /// Parses a resource that tasks can use. Revocable ones are left out, since they cannot be
    /// mixed with ordinary ones.
    fn parse(resource: &Value) -> Option<Self> {
        let kind = NAMES.iter().position(|name| resource["name"] == *name)?;
        let left = (resource["scalar"]["value"].as_f64()? * 1000.0).round() as u64;
        resource["revocable"].is_null().then(|| Self { kind, left, resource: resource.clone() })
    }

    fn is_reserved(&self) -> bool {
        list(&self.resource["reservations"]).next().is_some()
            || self.resource["role"].as_str().is_some_and(|role| role != "*")
    }
}

fn attribute(attribute: &Value) -> Option<(String, String)> {
    let value = match attribute["type"].as_str()? {
        "TEXT" => text(&attribute["text"]["value"]),
        "SCALAR" => attribute["scalar"]["value"].as_f64()?.to_string(),
        "RANGES" => {
            let ranges = list(&attribute["ranges"]["range"]);
            let ranges: Vec<_> =
                ranges.map(|it| format!("{}-{}", it["begin"], it["end"])).collect();
            format!("[{}]", ranges.join(","))
        }
        _ => return None,
    };
    Some((attribute["name"].as_str()?.to_owned(), value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_takes_reservations_first_and_changes_only_amounts() {
        let cpus = |value: f64, key: &str, more: Value| json!({ "name": "cpus", "scalar": { "value": value }, key: more });
        let reserved = |value| cpus(value, "reservations", json!([{ "role": "hpc" }]));
        let open = |value| cpus(value, "role", json!("*"));
        let offer = json!({
            "id": { "value": "o" },
            "agent_id": { "value": "a" },
            "resources": [open(4.0), cpus(8.0, "revocable", json!({})), reserved(2.1)],
        });
        let mut offer = Offer::parse(&offer).unwrap();
        assert_eq!(offer.cut(Amounts::new(5, Size(0), 0)), [reserved(2.1), open(2.9)]);
        assert_eq!(offer.free().to_string(), "1.1 CPUs and 0 B");
    }
}
