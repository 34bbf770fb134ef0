//! PMI-2 in MPICH's dialect and in Slurm's.

use mpictl_pmi::{Answer, Effect, Request, World};

use crate::node::{Node, mpich, reply, slurm, world};

#[test]
fn start_up_is_the_same_in_both_dialects() {
    for frame in [mpich, slurm] {
        let spawned_by = Some("kvs_6".into());
        let mut node = Node::of(World { universe_size: Some(8), spawned_by, ..world(3..4) });
        assert_eq!(
            node.ask("cmd=init pmi_version=2 pmi_subversion=0\n"),
            "cmd=response_to_init rc=0 pmi_version=2 pmi_subversion=0\n"
        );
        for (name, fields, expected) in [
            (
                "fullinit",
                "pmirank=3;threaded=FALSE;",
                "pmi-version=2;pmi-subversion=0;rank=3;size=4;appnum=1;debugged=FALSE;\
                 pmiverbose=FALSE;spawner-jobid=kvs_6;",
            ),
            ("job-getid", "thrid=0x7f;", "thrid=0x7f;jobid=kvs_7;"),
            ("info-getjobattr", "key=PMI_process_mapping;", "found=TRUE;value=(vector,(0,2,2));"),
            ("info-getjobattr", "key=universeSize;", "found=TRUE;value=8;"),
            ("kvs-get", "jobid=kvs_7;srcid=-1;key=-NONEXIST-KEY;", "found=FALSE;"),
            ("kvs-put", "key=k;value=a b=c;", ""),
        ] {
            let got = node.ask(&frame(&format!("cmd={name};{fields}")));
            assert_eq!(got, mpich(&format!("cmd={name}-response;{expected}rc=0;")));
        }
        let data = node.contribute(0, &frame("cmd=kvs-fence;"));
        assert_eq!(node.release(data), [reply(0, "    28cmd=kvs-fence-response;rc=0;")]);
        for job in ["jobid=kvs_7;", "jobid=;", "jobid;", ""] {
            let got = node.ask(&frame(&format!("cmd=kvs-get;{job}srcid=-1;key=k;")));
            assert_eq!(got, mpich("cmd=kvs-get-response;found=TRUE;value=a b=c;rc=0;"));
        }
        let done =
            [Effect::Finalized { local: 0 }, reply(0, &mpich("cmd=finalize-response;rc=0;"))];
        assert_eq!(node.send(0, &frame("cmd=finalize;")), done);
    }
}

#[test]
fn only_slurm_can_carry_a_semicolon() {
    let mut node = Node::new(0..1);
    node.ask(&slurm(r"cmd=kvs-put;key=k;value=;;a\;;;;b;;;"));
    node.fence();
    assert_eq!(node.ask("cmd=get key=k\n"), "cmd=get_result rc=0 value=;a\\;;b;\n");
    let got = node.ask(&slurm("cmd=kvs-get;key=k;"));
    assert_eq!(got, mpich(r"cmd=kvs-get-response;found=TRUE;value=;;a\;;;;b;;;rc=0;"));
    assert!(node.ask(&mpich("cmd=kvs-get;key=k;")).ends_with(";rc=1;"));
}

#[test]
fn a_node_attribute_wakes_those_who_wait_for_it() {
    let mut node = Node::new(0..3);
    let get = |key, wait| slurm(&format!("cmd=info-getnodeattr;key={key};wait={wait};"));
    let found = mpich("cmd=info-getnodeattr-response;found=TRUE;value=7;rc=0;");
    assert!(node.ask(&get("shm", "FALSE")).contains("found=FALSE;rc=0;"));
    assert_eq!(node.send(0, &get("shm", "TRUE")), []);
    assert_eq!(node.send(1, &get("other", "TRUE")), []);
    assert_eq!(
        node.send(2, &slurm("cmd=info-putnodeattr;key=shm;value=7;")),
        [reply(0, &found), reply(2, &mpich("cmd=info-putnodeattr-response;rc=0;"))]
    );
    assert_eq!(node.ask(&get("shm", "TRUE")), found);
}

#[test]
fn names_are_answered_for_both_dialects_at_once() {
    let mut node = Node::new(0..1);
    let (ticket, request) =
        node.request(&slurm("cmd=name-publish;name=a b;port=p;infokeycount=0;"));
    assert_eq!(request, Request::Publish { service: "a b".into(), port: "p".into() });
    let refused = mpich("cmd=name-publish-response;errmsg=taken  sorry;rc=1;");
    assert_eq!(node.answer(ticket, Answer::Failed("taken; sorry".into())), [reply(0, &refused)]);

    let (ticket, request) = node.request(&mpich("cmd=name-lookup;name=a b;"));
    assert_eq!(request, Request::Lookup { service: "a b".into() });
    let found = mpich("cmd=name-lookup-response;port=p;value=p;found=TRUE;rc=0;");
    assert_eq!(node.answer(ticket, Answer::Port("p".into())), [reply(0, &found)]);

    let (_, request) = node.request(&mpich("cmd=name-unpublish;name=a b;"));
    assert_eq!(request, Request::Unpublish { service: "a b".into() });
}

#[test]
fn an_abort_takes_its_code_from_the_text_and_is_otherwise_a_failure() {
    let called = "application called MPI_Abort(MPI_COMM_WORLD, 7) - process 1";
    for (text, code) in [
        (mpich(&format!("cmd=abort;exitcode=-1;message={called};")), 7),
        (slurm(&format!("cmd=abort;isworld=TRUE;msg={called};")), 7),
        (mpich("cmd=abort;exitcode=-1;message=bad input;"), -1),
        (slurm("cmd=abort;isworld=TRUE;msg=bad input;"), 1),
    ] {
        assert_eq!(Node::new(0..1).send(0, &text), [Effect::Abort { local: 0, code }]);
    }
}

#[test]
fn connecting_to_another_job_fails_without_ending_this_one() {
    let got = Node::new(0..1).ask(&slurm("cmd=job-connect;jobid=other;"));
    assert_eq!(got, mpich("cmd=job-connect-response;errmsg=not supported;rc=1;"));
}
