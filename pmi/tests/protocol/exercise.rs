//! What must hold for any input at all. The property tests and the fuzz target both call [`check`].

use bytes::Bytes;
use mpictl_pmi::{Answer, Effect, LocalRank, Server, World};

const RANKS: usize = 2;

/// Sends `input` from each rank, whole and then in reads of `read` bytes, and panics unless the
/// effects are the same and sound. `stray` is what the server gets as a port and as foreign data.
pub fn check(input: &[u8], read: usize, stray: &[u8]) {
    let effects = run(input, input.len(), stray);
    assert_eq!(effects, run(input, read, stray));
    let mut closed = [false; RANKS];
    for effect in effects {
        match effect {
            Effect::Reply { local, bytes } => {
                assert!(!closed[local], "a closed rank was answered");
                assert!(is_one_message(&bytes), "bad framing: {bytes:?}");
            }
            Effect::Abort { local, .. } | Effect::Violation { local, .. } => {
                assert!(!std::mem::replace(&mut closed[local], true), "a rank was closed twice");
            }
            _ => {}
        }
    }
}

/// Plays the coordinator too, until nothing is left to release or answer.
fn run(input: &[u8], read: usize, stray: &[u8]) -> Vec<Effect> {
    let mut server = Server::new(World {
        kvs_name: "kvs".into(),
        size: RANKS as u32,
        universe_size: None,
        spawned_by: None,
        local: (0..RANKS as u32).map(|rank| LocalRank { rank, appnum: 0 }).collect(),
        mapping: None,
    });
    let mut out = Vec::new();
    for local in 0..RANKS {
        input.chunks(read.max(1)).for_each(|bytes| server.receive(local, bytes, &mut out));
    }
    let mut done = 0;
    while let Some(effect) = out.get(done).cloned() {
        done += 1;
        match effect {
            Effect::Contribute(data) => {
                let with_stray = server.release([&data, stray].concat().into(), &mut out);
                assert_eq!(with_stray.or_else(|_| server.release(data, &mut out)), Ok(()));
            }
            Effect::Request { ticket, .. } => {
                let answer = match done % 4 {
                    0 => Answer::Done,
                    1 => Answer::Port(Bytes::copy_from_slice(stray)),
                    2 => Answer::Spawned { kvs_name: String::from_utf8_lossy(stray).into() },
                    _ => Answer::Failed(String::from_utf8_lossy(stray).into()),
                };
                server.answer(ticket, answer, &mut out);
            }
            Effect::TopologyWanted => server.supply_topology(Some(b"/topology.xml"), &mut out),
            _ => {}
        }
    }
    out
}

fn is_one_message(reply: &[u8]) -> bool {
    if reply.starts_with(b"cmd=") {
        return reply.iter().position(|&byte| byte == b'\n') == Some(reply.len() - 1);
    }
    let (header, body) = reply.split_at(6);
    header == format!("{:>6}", body.len()).as_bytes()
        && body.starts_with(b"cmd=")
        && (body.ends_with(b";rc=0;") || body.ends_with(b";rc=1;"))
}
