//! One `MPI_Comm_spawn_multiple` as each client writes it. `|` stands for a newline.

use bytes::Bytes;
use mpictl_pmi::{Answer, ProtocolError, Request, Spawn, SpawnCommand};

use crate::node::{Node, mpich, reply, slurm};

const PREPUT: &str = "preput_num=1|preput_key_0=PARENT_ROOT_PORT_NAME|preput_val_0=tag#0$|";
const INFO: &str = "info_num=1|info_key_0=foo|info_val_0=b ar|";

fn expected(argument: &str) -> Request {
    let first = SpawnCommand {
        program: "./t5".into(),
        args: vec!["child".into(), Bytes::from(argument.to_owned())],
        ranks: 1,
        info: vec![("foo".into(), "b ar".into())],
    };
    let second = SpawnCommand { program: "./t6".into(), args: vec![], ranks: 2, info: vec![] };
    let preput = vec![("PARENT_ROOT_PORT_NAME".into(), "tag#0$".into())];
    Request::Spawn(Spawn { commands: vec![first, second], preput })
}

fn block(number: u32, rest: &str) -> String {
    let program = number + 4;
    let head = format!("nprocs={number}|execname=./t{program}|totspawns=2|spawnssofar={number}");
    format!("mcmd=spawn|{head}|{rest}endcmd|").replace('|', "\n")
}

fn v2(argument: &str) -> String {
    format!(
        "cmd=spawn;ncmds=2;preputcount=1;ppkey0=PARENT_ROOT_PORT_NAME;ppval0=tag#0$;\
         subcmd=./t5;maxprocs=1;argc=2;argv0=child;argv1={argument};\
         infokeycount=1;infokey0=foo;infoval0=b ar;subcmd=./t6;maxprocs=2;argc=0;infokeycount=0;"
    )
}

#[test]
fn pmi_1_blocks_make_one_request_and_get_one_reply() {
    for argument in ["a b", r"back\sl", "", "import os\nx=1\n\nprint(x)\n"] {
        let args = format!("arg1=child|arg2={argument}|");
        let mpich = [format!("argcnt=2|{args}{PREPUT}{INFO}"), "argcnt=0|info_num=0|".into()];
        let intel = [format!("{args}argcnt=2|{PREPUT}{INFO}"), format!("argcnt=0|{PREPUT}")];
        for [first, second] in [mpich, intel] {
            let mut node = Node::new(0..1);
            assert_eq!(node.send(0, &block(1, &first)), []);
            let (ticket, request) = node.request(&block(2, &second));
            assert_eq!(request, expected(argument));
            let effects = node.answer(ticket, Answer::Spawned { kvs_name: "kvs_8".into() });
            assert_eq!(effects, [reply(0, "cmd=spawn_result rc=0\n")]);
        }
    }
}

#[test]
fn pmi_2_arguments_keep_their_semicolons() {
    for argument in ["a b", "", "cd /tmp;x=1;;ls;"] {
        for text in [mpich(&v2(argument)), slurm(&v2(&argument.replace(';', ";;")))] {
            let mut node = Node::new(0..1);
            let (ticket, request) = node.request(&text);
            assert_eq!(request, expected(argument));
            let effects = node.answer(ticket, Answer::Spawned { kvs_name: "kvs_8".into() });
            assert_eq!(effects, [reply(0, &mpich("cmd=spawn-response;jobid=kvs_8;rc=0;"))]);
        }
    }
}

#[test]
fn a_malformed_spawn_is_a_violation() {
    for (text, expected) in [
        (block(2, ""), ProtocolError::SpawnOrder),
        (block(1, "") + "cmd=finalize\n", ProtocolError::SpawnOrder),
        (block(1, "argcnt=2|arg1=a|"), ProtocolError::MissingField("arg2".into())),
        (block(1, "argcnt=99999999999|"), ProtocolError::BadNumber("argcnt")),
        (block(1, "").replace("nprocs=1", "nprocs=0"), ProtocolError::BadNumber("nprocs")),
        ("mcmd=fork\n".into(), ProtocolError::Unsupported("fork".into())),
        (mpich(&v2("a").replace("ncmds=2", "ncmds=3")), ProtocolError::SpawnOrder),
        (mpich("cmd=spawn;ncmds=0;"), ProtocolError::SpawnOrder),
    ] {
        assert_eq!(Node::new(0..1).violation(&text), expected, "{text}");
    }
}
