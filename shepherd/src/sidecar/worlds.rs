//! Worlds as PMIx namespaces: their names, and what the library is told about each.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bytes::Bytes;
use mpictl_common::ids::{AttemptId, ProcessId};
use mpictl_common::{plan, topology};
use mpictl_proto::v1 as pb;

use super::ffi::Value::{Bool, Infos, Rank, Text, U16, U32};
use super::ffi::{Info, Library, LibraryError, Proc, Status, Value};
use super::locality::Localities;

/// The namespace of the servers, in which each has its share's number.
pub const SERVER: &str = "mpictl-server";

/// Returns a world's PMIx namespace. Open MPI makes a job id from a hash of what precedes the `@`
/// and the number that follows it.
pub fn namespace(id: AttemptId, world: u32) -> String {
    format!("mpictl-{}-{}@{}", id.job, id.attempt, world + 1)
}

/// Returns the host name that the library is told for this node. Dots are replaced, since the library takes
/// one for the start of a domain.
pub fn own_host_name(setup: &pb::SidecarSetup) -> String {
    setup.node.replace('.', "-")
}

/// Converts our name for a process into PMIx's.
pub fn proc(id: AttemptId, process: ProcessId) -> Proc {
    Proc::new(&namespace(id, process.world), process.rank)
}

/// Converts PMIx's name for a process into ours. Fails for a namespace of any other job or attempt.
pub fn process(id: AttemptId, proc: &Proc) -> Result<ProcessId, Status> {
    let name = proc.namespace().to_string_lossy();
    let world =
        name.rsplit_once('@').and_then(|(_, number)| number.parse::<u32>().ok()?.checked_sub(1));
    let world = world.filter(|world| namespace(id, *world) == name).ok_or(Status::NOT_FOUND)?;
    Ok(ProcessId { world, rank: proc.rank })
}

/// Lists the members of a collective, in an order that is the same on every share.
pub fn participants(id: AttemptId, procs: &[Proc]) -> Result<Vec<pb::Participants>, Status> {
    let mut worlds: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
    for proc in procs {
        worlds.entry(process(id, proc)?.world).or_default().push(proc.rank);
    }
    let tidy = |(world, mut ranks): (u32, Vec<u32>)| {
        if ranks.contains(&Proc::WILDCARD) {
            ranks.clear();
        }
        ranks.sort_unstable();
        ranks.dedup();
        pb::Participants { world, ranks }
    };
    Ok(worlds.into_iter().map(tidy).collect())
}

/// Describes this share and its worlds to the library.
pub struct WorldRegistry {
    pub id: AttemptId,
    pub setup: pb::SidecarSetup,
}

impl WorldRegistry {
    pub fn server_settings(&self) -> Vec<Info> {
        infos([
            ("pmix.srvr.tmpdir", Text(self.setup.directory.clone())),
            ("pmix.sys.tmpdir", Text(self.setup.directory.clone())),
            ("pmix.srv.nspace", Text(SERVER.into())),
            // The library surveys the hardware in any case. This spares each rank doing the same.
            ("pmix.srvr.share", Bool(true)),
            ("pmix.srv.rank", Rank(self.setup.share)),
            ("pmix.hname", Text(self.host_name(self.setup.share).into())),
        ])
    }

    /// Tells the library about a world and its local ranks.
    pub fn register(
        &self,
        library: &Library,
        world: &pb::SpawnedWorld,
    ) -> Result<(), LibraryError> {
        let plan = world.plan.clone().unwrap_or_default();
        let (name, size) = (namespace(self.id, plan.world), plan::size(&plan));
        let mut nodes: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
        plan::runs(&plan).for_each(|(share, ranks)| nodes.entry(share).or_default().extend(ranks));
        let counts = || world.apps.iter().map(|app| app.ranks);
        let firsts: Vec<u32> =
            counts().scan(0, |next, ranks| Some(std::mem::replace(next, *next + ranks))).collect();
        // Open MPI 4 empties both when a rank finalizes, so nothing else may be in them.
        let sessions = Path::new(OsStr::from_bytes(&self.setup.directory)).join("worlds");
        let session = sessions.join(plan.world.to_string());
        if nodes.contains_key(&self.setup.share) {
            // Open MPI tries again, and says why it cannot.
            let _ = fs::create_dir_all(&session);
        }
        let mut facts = infos([
            ("pmix.jobid", Text(name.clone().into())),
            ("pmix.job.size", U32(size)),
            ("pmix.max.size", U32(size)),
            ("pmix.univ.size", U32(self.setup.universe_size.unwrap_or(size))),
            ("pmix.job.napps", U32(world.apps.len() as u32)),
            ("pmix.nmap", Text(join(nodes.keys().map(|share| self.host_name(*share)), ",").into())),
            ("pmix.pmap", Text(join(nodes.values().map(|ranks| join(ranks, ",")), ";").into())),
            ("pmix.tmpdir", Text(sessions.as_os_str().as_bytes().to_vec().into())),
            ("pmix.nsdir", Text(session.as_os_str().as_bytes().to_vec().into())),
            ("pmix.tdir.rmclean", Bool(true)),
            ("OMPI_APP_SIZES", Text(join(counts(), " ").into())),
            ("OMPI_FIRST_RANKS", Text(join(&firsts, " ").into())),
        ]);
        if let Some(parent) = world.parent {
            let parent = Value::Proc(Box::new(proc(self.id, parent.into())));
            facts.extend(infos([("pmix.spawned", Bool(true)), ("pmix.parent", parent)]));
        }
        for ((number, app), first) in (0..).zip(&world.apps).zip(&firsts) {
            let mut app_facts = infos([
                ("pmix.appnum", U32(number)),
                ("pmix.app.size", U32(app.ranks)),
                ("pmix.aldr", Rank(*first)),
                ("pmix.app.argv", Text(app.argv.join(&b' ').into())),
            ]);
            if !app.working_dir.is_empty() {
                app_facts.push(("pmix.wdir".into(), Text(app.working_dir.clone())));
            }
            facts.push(("pmix.app.arr".into(), Infos(app_facts)));
        }
        let mut bindings = binding_facts(world).into_iter();
        // The library can work out the rest from the maps, in a fifth of the memory. It does that for no
        // rank once it is told about one.
        if world.apps.len() > 1 || bindings.len() > 0 {
            for (node, (share, ranks)) in (0..).zip(&nodes) {
                facts.extend(ranks.iter().zip(0..=u16::MAX).map(|(&rank, local)| {
                    let app = firsts.partition_point(|first| *first <= rank).saturating_sub(1);
                    let mut rank_facts = infos([
                        ("pmix.rank", Rank(rank)),
                        ("pmix.grank", Rank(rank)),
                        ("pmix.apprank", Rank(rank - firsts[app])),
                        ("pmix.appnum", U32(app as u32)),
                        ("pmix.nodeid", U32(node)),
                        ("pmix.lrank", U16(local)),
                        ("pmix.nrank", U16(local)),
                        ("pmix.hname", Text(self.host_name(*share).into())),
                    ]);
                    if *share == self.setup.share {
                        rank_facts.extend(bindings.next().unwrap_or_default());
                    }
                    ("pmix.pdata".into(), Infos(rank_facts))
                }));
            }
        }
        library.register(&name, nodes.get(&self.setup.share).map_or(&[], Vec::as_slice), &facts)
    }

    /// Returns the host name that the library is told for a share. Other nodes get made-up names:
    /// they only have to differ, and sending every node's to every node would grow as the square of
    /// their number.
    fn host_name(&self, share: u32) -> String {
        if share == self.setup.share {
            own_host_name(&self.setup)
        } else {
            format!("remote+{share}")
        }
    }
}

/// Describes where each local rank of a world is bound. The list is empty if none is.
fn binding_facts(world: &pb::SpawnedWorld) -> Vec<Vec<Info>> {
    let ranks = || world.devices.iter().flat_map(|devices| &devices.ranks);
    let cpus = ranks().any(|rank| !rank.cpus.is_empty()).then(|| topology::allowed(true));
    let Some(Ok(cpus)) = cpus else { return Vec::new() };
    let localities = Localities::new(&cpus);
    let facts = |pb::RankDevices { cpus, .. }: &pb::RankDevices| match localities.of(cpus) {
        locality if locality.is_empty() => Vec::new(),
        locality => infos([
            ("pmix.cpuset", Text(join(cpus, ",").into())),
            ("pmix.locstr", Text(locality.into())),
        ]),
    };
    ranks().map(facts).collect()
}

fn infos<const N: usize>(pairs: [(&'static str, Value); N]) -> Vec<Info> {
    pairs.into_iter().map(|(key, value)| (Bytes::from(key), value)).collect()
}

fn join(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

#[cfg(test)]
mod tests {
    use mpictl_common::ids::JobId;

    use super::*;

    #[test]
    fn participants_have_one_form_and_belong_to_this_attempt() {
        let id = AttemptId { job: JobId::from_bits(1), attempt: 1 };
        let procs = [(1, 4), (0, 3), (1, Proc::WILDCARD), (0, 1), (0, 3)]
            .map(|(world, rank)| proc(id, ProcessId { world, rank }));
        let expected =
            [(0, vec![1, 3]), (1, vec![])].map(|(world, ranks)| pb::Participants { world, ranks });
        assert_eq!(participants(id, &procs), Ok(expected.to_vec()));
        assert_eq!(participants(AttemptId { attempt: 2, ..id }, &procs), Err(Status::NOT_FOUND));
    }
}
