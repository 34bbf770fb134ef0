use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn programs(line: &str) -> Result<String, String> {
    let request = parse(line.split(' ').map(Into::into).collect(), None);
    let Request::Run(arguments) = request.map_err(|faults| faults.join("\n"))? else {
        return Ok(String::new());
    };
    let show = |one: &Program| format!("{}{:?}", one.ranks.unwrap_or(0), one.command);
    Ok(arguments.programs.iter().map(show).collect())
}

#[test]
fn a_programs_words_run_to_the_next_colon() {
    let read = programs("---NP=2 -env A : a -n 3  -- : -l -- -b");
    assert_eq!(read.unwrap(), r#"2["a", "-n", "3", "", "--"]0["-b"]"#);
}

#[test]
fn a_refusal_names_the_option() {
    for (line, start) in [
        ("--colour red a", "--colour: this mpiexec has no such option"),
        ("-profile a", "-profile: not supported"),
        ("-n 0 a", "-n: \"0\" is not a number"),
        ("-n 1 -np 2 a", "-np: an earlier option"),
        ("-genv A", "-genv: a value is missing"),
        ("-l=1 a", "-l takes no value"),
        ("-bind-to l9cache a", "-bind-to: \"l9cache\" is not one of none, "),
        ("-bind-to core:0 a", "-bind-to: \"0\" is not a number"),
        ("-l", "a program is missing"),
        ("a : : b", "a program is missing"),
        ("a : -n 2", "a program is missing"),
    ] {
        let error = programs(line).unwrap_err();
        assert!(error.starts_with(start), "{line}: {error}");
    }
}

#[test]
fn no_name_has_two_rows() {
    let mut names = std::collections::HashSet::new();
    for name in options::rows().flat_map(|row| row.names.split(' ')) {
        assert!(names.insert(name), "{name}");
    }
}

#[test]
fn a_configuration_file_has_a_program_on_each_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let line = format!("-configfile {}", file.path().display());
    let read = |text: &str| std::fs::write(&file, text).map(|()| programs(&line)).unwrap();
    let saved = "\u{feff}# note \\\r\n-l\r\n-n 2 \\\r\n a 'b c' # note\r\n\r\nd";
    assert_eq!(read(saved).unwrap(), r#"2["a", "b c"]0["d"]"#);
    assert!(read("a\n-z b").unwrap_err().contains(":2: -z: this mpiexec"));
    assert!(read("a 'b").unwrap_err().contains(":1: a quote"));
    assert!(read(&line).unwrap_err().contains("cannot name another"));
}

#[test]
fn the_help_and_the_docs_agree_on_options_that_exist() {
    let options = |text: &'static str| -> Vec<&str> {
        let words = text.split([' ', ',', ';', '`', '\n']);
        words.filter(|word| word.starts_with('-') && word.len() > 1).collect()
    };
    let rows = include_str!("../../../docs/mpiexec.md").lines();
    let first_cells = rows.filter_map(|row| row.strip_prefix("| `-").and(row.split('|').nth(1)));
    let documented: Vec<&str> = first_cells.flat_map(options).collect();
    for option in options(include_str!("../help.txt")) {
        assert!(documented.contains(&option), "{option}");
    }
    for option in documented {
        assert!(!programs(option).is_err_and(|error| error.contains("no such")), "{option}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn whatever_is_accepted_has_whole_programs(line in "((-n|-env|-x|-H|--|-|:|=|2|a|-l=|) ){0,8}a") {
        if let Ok(shown) = programs(&line) {
            prop_assert!(shown.contains('[') && !shown.contains("[]") && !shown.contains("\":\""));
        }
    }
}
