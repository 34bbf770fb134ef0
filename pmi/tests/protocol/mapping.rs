//! `PMI_process_mapping` in the one form that every library reads.

use mpictl_pmi::limits::MAX_MAPPING_BYTES;
use mpictl_pmi::process_mapping;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::properties::seeded;

#[test]
fn regular_layouts_fold_into_few_triples() {
    for (runs, expected) in [
        (vec![(9, 1), (9, 1), (5, 0), (4, 2)], "(vector,(0,2,2))"),
        (vec![(1, 1), (0, 1), (1, 1), (0, 1)], "(vector,(0,2,1),(0,2,1))"),
        (
            (0..1024).map(|node| (node, 128)).chain([(5000, 3)]).collect(),
            "(vector,(0,1024,128),(1024,1,3))",
        ),
    ] {
        assert_eq!(process_mapping(runs).as_deref(), Some(expected));
    }
}

#[test]
fn there_is_none_for_no_ranks_or_past_the_safe_length() {
    assert_eq!(process_mapping([]), None);
    // A triple takes 8 bytes, and 9 with a count of two digits.
    let uneven = |long| (0..83).map(move |n| (n % 2, if n < long { 10 + n } else { 1 + n % 2 }));
    assert_eq!(process_mapping(uneven(1)).map(|text| text.len()), Some(MAX_MAPPING_BYTES));
    assert_eq!(process_mapping(uneven(2)), None);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn it_expands_to_the_placement_with_dense_node_numbers(runs in vec((0..6u32, 1..4u32), 1..40)) {
        let mut order = Vec::new();
        let mut expected = Vec::new();
        for &(node, ranks) in &runs {
            if !order.contains(&node) {
                order.push(node);
            }
            expected.extend((0..ranks).filter_map(|_| order.iter().position(|&n| n == node)));
        }
        let text = process_mapping(runs).unwrap_or_default();
        let numbers: Vec<usize> = text.split(['(', ',', ')']).flat_map(str::parse).collect();
        let expanded: Vec<usize> = numbers
            .chunks(3)
            .flat_map(|triple| (0..triple[1] * triple[2]).map(|n| triple[0] + n / triple[2]))
            .collect();
        prop_assert_eq!(expanded, expected);
    }
}
