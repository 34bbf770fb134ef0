//! Makes the PMIx event for a death, and converts ranks' own events for their way between nodes.

use mpictl_common::ids::AttemptId;
use mpictl_proto::v1 as pb;

use super::ffi::{BOOL, BYTE_OBJECT, DATA_ARRAY, Event, Info, PROC, Proc, STRING, Value};
use super::worlds;

// Open MPI survives only these statuses, and PMIX_ERR_PROC_ABORTED.
const ABORTED_BY_SIGNAL: i32 = -402;
const ENDED_WITHOUT_FINALIZING: i32 = -200;
/// The ranges of an event that is only for the launcher, and of one for the ranks of one node.
const RANGE_LAUNCHER: u8 = 1;
const RANGE_NODE: u8 = 2;
/// The library marks an event with this while it passes it on.
const INTERNAL_MARK: &str = "pmix.srvr.internal.notify";

/// Returns the event that tells the ranks of this share of a death.
pub fn of_death(id: AttemptId, share: u32, death: &pb::Death) -> Event {
    let status = match death.verdict.as_ref().map(pb::Verdict::reason) {
        Some(pb::Reason::RankSignal | pb::Reason::Oom) => ABORTED_BY_SIGNAL,
        _ => ENDED_WITHOUT_FINALIZING,
    };
    let affected = Value::Proc(Box::new(worlds::proc(id, death.process.into())));
    let source = Proc::new(worlds::SERVER, share);
    Event { status, source, range: RANGE_NODE, infos: vec![("pmix.evproc".into(), affected)] }
}

/// Converts an event for the other nodes. Returns `None` if it is not a rank's, or not for them. An info of
/// a type that cannot travel is left out.
pub fn to_message(id: AttemptId, event: Event) -> Option<pb::PmixEvent> {
    let process = |proc: &Proc| Some(pb::Process::from(worlds::process(id, proc).ok()?));
    let info = |(key, value): Info| {
        let (kind, data, procs) = match value {
            _ if key == INTERNAL_MARK => return None,
            Value::Bool(flag) => (BOOL, vec![flag.into()].into(), Vec::new()),
            Value::Number(kind, bytes) => (kind, bytes.to_vec().into(), Vec::new()),
            Value::Text(text) => (STRING, text, Vec::new()),
            Value::Blob(data) => (BYTE_OBJECT, data, Vec::new()),
            Value::Proc(proc) => (PROC, Default::default(), vec![*proc]),
            Value::Procs(procs) => (DATA_ARRAY, Default::default(), procs),
            _ => return None,
        };
        let processes = procs.iter().filter_map(process).collect();
        Some(pb::PmixInfo { key, r#type: kind.into(), data, processes })
    };
    let source = process(&event.source).filter(|_| event.range != RANGE_LAUNCHER)?;
    let infos = event.infos.into_iter().filter_map(info).collect();
    Some(pb::PmixEvent {
        source: Some(source),
        status: event.status,
        range: event.range.into(),
        infos,
    })
}

/// Converts an event that has come from another node.
pub fn from_message(id: AttemptId, message: pb::PmixEvent) -> Event {
    let proc = |process: &pb::Process| worlds::proc(id, (*process).into());
    let info = |pb::PmixInfo { key, r#type, data, processes }| {
        let value = match u16::try_from(r#type).ok()? {
            BOOL => Value::Bool(*data != [0]),
            STRING => Value::Text(data),
            BYTE_OBJECT => Value::Blob(data),
            PROC => Value::Proc(Box::new(proc(processes.first()?))),
            DATA_ARRAY => Value::Procs(processes.iter().map(proc).collect()),
            kind => Value::Number(kind, data[..].try_into().ok()?),
        };
        Some((key, value))
    };
    Event {
        status: message.status,
        source: proc(&message.source.unwrap_or_default()),
        range: message.range.try_into().unwrap_or(RANGE_NODE),
        infos: message.infos.into_iter().filter_map(info).collect(),
    }
}

#[cfg(test)]
mod tests {
    use mpictl_common::ids::{JobId, ProcessId};

    use super::*;

    #[test]
    fn an_event_arrives_with_every_info_that_can_travel() {
        let id = AttemptId { job: JobId::from_bits(1), attempt: 1 };
        let proc = |rank| worlds::proc(id, ProcessId { world: 1, rank });
        let event = |range, more: &[Value]| {
            let values = [
                Value::Bool(false),
                Value::Number(14, [7, 0, 0, 0, 0, 0, 0, 0]),
                Value::Text("text".into()),
                Value::Blob("blob".into()),
                Value::Proc(Box::new(proc(2))),
                Value::Procs(vec![proc(3), proc(Proc::WILDCARD)]),
            ];
            let infos = values.iter().chain(more).map(|it| ("key".into(), it.clone())).collect();
            Event { status: -3001, source: proc(0), range, infos }
        };
        let sent = to_message(id, event(5, &[Value::Other])).unwrap();
        assert_eq!(from_message(id, sent), event(5, &[]));
        assert_eq!(to_message(id, event(RANGE_LAUNCHER, &[])), None);
    }
}
