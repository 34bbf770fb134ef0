//! PMI-1 as MPICH, MVAPICH and Intel MPI speak it.

use mpictl_pmi::{Answer, Effect, ProtocolError, Request, Server, World};

use crate::node::{Node, reply, world};

const INIT: &str = "cmd=init pmi_version=1 pmi_subversion=1\n";
const READY: &str = "cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1\n";

#[test]
fn start_up_questions_are_answered_on_the_node() {
    let mut node = Node::new(3..4);
    node.0.supply_topology(Some(b"/run/topology.xml"), &mut Vec::new());
    for (request, expected) in [
        ("get_maxes", "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=16384"),
        ("get_appnum", "appnum rc=0 appnum=1"),
        ("get_my_kvsname", "my_kvsname rc=0 kvsname=kvs_7"),
        ("get_universe_size", "universe_size rc=0 size=-1"),
        ("get kvsname=kvs_7 key=PMI_process_mapping", "get_result rc=0 value=(vector,(0,2,2))"),
        ("get key=PMI_hwloc_xmlfile  x=y kvsname=kvs_7", "get_result rc=0 value=/run/topology.xml"),
        ("get kvsname=kvs_7 key=PMI_mpi_memory_alloc_kinds", "get_result rc=1 msg=key_not_found"),
        ("get kvsname=other key=PMI_process_mapping", "get_result rc=1 msg=key_not_found"),
        ("put kvsname=other key=k value=v", "put_result rc=1 msg=unknown_kvsname"),
        ("put kvsname=kvs_7 key=PMI_process_mapping value=v", "put_result rc=1 msg=reserved_key"),
    ] {
        assert_eq!(node.ask(&format!("cmd={request}\n")), format!("cmd={expected}\n"));
    }
}

#[test]
fn the_universe_size_and_a_missing_mapping_come_from_the_world() {
    let mut node = Node::of(World { universe_size: Some(9), mapping: None, ..world(0..1) });
    assert_eq!(node.ask("cmd=get_universe_size\n"), "cmd=universe_size rc=0 size=9\n");
    assert!(node.ask("cmd=get kvsname=kvs_7 key=PMI_process_mapping\n").contains("rc=1"));
}

#[test]
fn init_may_be_repeated_before_and_after_finalize() {
    let mut node = Node(Server::new(world(0..2)));
    for _ in 0..2 {
        assert_eq!(node.send(1, INIT), [Effect::Initialized { local: 1 }, reply(1, READY)]);
        assert_eq!(node.send(1, INIT), [reply(1, READY)]);
        let done = [Effect::Finalized { local: 1 }, reply(1, "cmd=finalize_ack rc=0\n")];
        assert_eq!(node.send(1, "cmd=finalize\n"), done);
    }
}

#[test]
fn values_come_back_byte_for_byte() {
    let mut node = Node::new(0..1);
    for value in ["segments=9", r"a\b", "two words key=x", "tag#0$connentry#20AE$", "é;"] {
        node.ask(&format!("cmd=put kvsname=kvs_7 key=-bcast-1-0 value={value}\n"));
        node.fence();
        let got = node.ask("cmd=get kvsname=kvs_7 key=-bcast-1-0\n");
        assert_eq!(got, format!("cmd=get_result rc=0 value={value}\n"));
    }
}

#[test]
fn a_value_that_would_break_the_client_is_an_error() {
    let mut node = Node::new(0..1);
    for value in ["", "one\ncmd=barrier_out"] {
        node.0.preput("k", value);
        let got = node.ask("cmd=get kvsname=kvs_7 key=k\n");
        assert!(got.starts_with("cmd=get_result rc=1 msg=") && got.lines().count() == 1, "{got}");
    }
}

#[test]
fn every_form_of_abort_gives_its_code_and_ends_the_conversation() {
    for (fields, code) in [
        (" exitcode=7", 7),
        (" exitcode=7 message=abort", 7),
        (" exitcode=-1 message=called MPI_Abort(exitcode=3) - process 0", -1),
        ("", 1),
    ] {
        let effects = Node::new(0..1).send(0, &format!("cmd=abort{fields}\ncmd=finalize\n"));
        assert_eq!(effects, [Effect::Abort { local: 0, code }]);
    }
}

#[test]
fn names_are_forwarded_and_answered_once() {
    let mut node = Node::new(0..1);
    let service = || "my ocean".into();
    for (line, expected, answer, result) in [
        (
            "publish_name service=my ocean port=tag#0$ x=1",
            Request::Publish { service: service(), port: "tag#0$ x=1".into() },
            Answer::Done,
            "publish_result rc=0",
        ),
        (
            "lookup_name service=my ocean",
            Request::Lookup { service: service() },
            Answer::Port("tag#0$".into()),
            "lookup_result rc=0 port=tag#0$",
        ),
        (
            "unpublish_name service=my ocean",
            Request::Unpublish { service: service() },
            Answer::Failed("no such\nname".into()),
            "unpublish_result rc=1 msg=no_such_name",
        ),
    ] {
        let (ticket, request) = node.request(&format!("cmd={line}\n"));
        assert_eq!(request, expected);
        assert_eq!(node.answer(ticket, answer.clone()), [reply(0, &format!("cmd={result}\n"))]);
        assert_eq!(node.answer(ticket, answer), []);
    }
}

#[test]
fn a_violation_names_its_cause_and_closes_only_that_rank() {
    for (text, expected) in [
        ("Hello", ProtocolError::NotPmi),
        ("computing", ProtocolError::NotPmi),
        ("1 2 3 4", ProtocolError::NotPmi),
        ("cmd=\x1b[2J\n", ProtocolError::Unsupported(r"\x1b[2J".into())),
        ("cmd=barrier_in group=3,0:7\n", ProtocolError::Unsupported("barrier_in group".into())),
        ("cmd=put kvsname=kvs_7 key=k\n", ProtocolError::MissingField("value".into())),
        ("cmd=init pmi_version=3\n", ProtocolError::BadNumber("pmi_version")),
    ] {
        let mut node = Node::new(0..2);
        assert_eq!(node.violation(text), expected);
        assert_eq!(node.send(0, INIT), []);
        assert_eq!(node.send(1, INIT), [reply(1, READY)]);
    }
}

#[test]
fn the_launcher_is_asked_for_the_topology_only_when_a_rank_wants_it() {
    let (get, mut node) = ("cmd=get kvsname=kvs_7 key=PMI_hwloc_xmlfile\n", Node::new(0..2));
    assert_eq!(node.send(1, get), [Effect::TopologyWanted]);
    let mut out = Vec::new();
    node.0.supply_topology(None, &mut out);
    let missing = node.ask(get);
    assert!(missing.starts_with("cmd=get_result rc=1"), "{missing}");
    assert_eq!(out, [reply(1, &missing)]);
}
