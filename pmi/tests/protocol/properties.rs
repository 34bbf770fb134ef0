//! Random conversations, whole and damaged.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::exercise::check;
use crate::node::{Node, mpich, slurm};

pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

/// The fuzzer's starting points: every command, in each version and dialect.
const SEEDS: [&str; 3] = [
    include_str!("../../fuzz/seeds/v1"),
    include_str!("../../fuzz/seeds/v2-mpich"),
    include_str!("../../fuzz/seeds/v2-slurm"),
];

fn conversation() -> impl Strategy<Value = Vec<u8>> {
    let messages: Vec<&str> = SEEDS.iter().flat_map(|seed| seed.split_inclusive("\n\n")).collect();
    vec(select(messages), 1..30).prop_map(|messages| messages.concat().into_bytes())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_split_gives_the_same_effects(input in conversation(), read in 1..90usize) {
        check(&input, read, b"port");
    }

    #[test]
    fn damaged_conversations_never_panic(
        mut input in conversation(),
        damage in vec((any::<Index>(), prop_oneof![any::<u8>(), select(&b"\n ;=09"[..])]), 1..4),
        read in 1..90usize,
        stray in vec(select(&b"\0\x01\n;k"[..]), 0..12),
    ) {
        for (at, byte) in damage {
            *at.get_mut(&mut input) = byte;
        }
        check(&input, read, &stray);
    }

    #[test]
    fn garbage_never_panics(
        opening in select(&["", "cmd=", "cmd=put ", "mcmd=spawn\n", "    20cmd=", "20    cmd="][..]),
        garbage in vec(any::<u8>(), 0..200),
        read in 1..20usize,
    ) {
        check(&[opening.as_bytes(), &garbage].concat(), read, &garbage);
    }

    #[test]
    fn a_get_returns_the_last_put_before_the_last_barrier(
        rounds in vec(vec((0..40usize, "[ab;= \n\\\\]{0,6}"), 0..12), 1..6),
    ) {
        let mut node = Node::new(0..1);
        let mut model = vec![String::from("found=FALSE"); 40];
        for puts in rounds {
            for (key, value) in puts {
                let value = value.replace(';', ";;");
                node.ask(&slurm(&format!("cmd=kvs-put;key={key};value={value};")));
                model[key] = format!("found=TRUE;value={value}");
            }
            node.fence();
            for (key, expected) in model.iter().enumerate() {
                let got = node.ask(&slurm(&format!("cmd=kvs-get;key={key};")));
                prop_assert_eq!(got, mpich(&format!("cmd=kvs-get-response;{expected};rc=0;")));
            }
        }
    }
}
