//! Fails on a breaking change to a released `.proto` file.
//!
//! Each declaration is written as one line that holds its name, number and type. Every line of every
//! release in `proto/released` must still be among today's lines, so only additions pass. Names count
//! as well as numbers, because generated code and gRPC reflection show them to users.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use mpictl_proto::{DESCRIPTORS, PROTOCOL_VERSION};
use protox::prost_reflect::{DescriptorPool, FieldDescriptor, Kind, MethodDescriptor};

/// Returns the declarations of `released` that `current` has lost or changed.
fn breaking_changes(released: &DescriptorPool, current: &DescriptorPool) -> Vec<String> {
    declarations(released).difference(&declarations(current)).cloned().collect()
}

/// Describes every message, field, enum, enum value, service and method in one line each.
fn declarations(pool: &DescriptorPool) -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    for message in pool.all_messages() {
        lines.insert(format!("message {}", message.full_name()));
        lines.extend(message.fields().map(|field| describe_field(&field)));
    }
    for enumeration in pool.all_enums() {
        let name = enumeration.full_name();
        lines.insert(format!("enum {name}"));
        for value in enumeration.values() {
            lines.insert(format!("value {name}.{} = {}", value.name(), value.number()));
        }
    }
    for service in pool.services() {
        lines.insert(format!("service {}", service.full_name()));
        lines.extend(service.methods().map(|method| describe_method(&method)));
    }
    lines
}

fn describe_field(field: &FieldDescriptor) -> String {
    let kind = match field.kind() {
        Kind::Message(message) => format!("message {}", message.full_name()),
        Kind::Enum(enumeration) => format!("enum {}", enumeration.full_name()),
        scalar => format!("{scalar:?}"),
    };
    // An `optional` field is the only member of a hidden oneof, so it is tested for first.
    let form = match field.containing_oneof() {
        _ if field.field_descriptor_proto().proto3_optional() => "optional".to_owned(),
        Some(oneof) => format!("in oneof {}", oneof.name()),
        None if field.is_map() => "map".to_owned(),
        None if field.is_list() => "repeated".to_owned(),
        None => "single".to_owned(),
    };
    format!("field {} = {}: {kind}, {form}", field.full_name(), field.number())
}

fn describe_method(method: &MethodDescriptor) -> String {
    let stream = |streams| if streams { "stream " } else { "" };
    format!(
        "method {}({}{}) returns ({}{})",
        method.full_name(),
        stream(method.is_client_streaming()),
        method.input().full_name(),
        stream(method.is_server_streaming()),
        method.output().full_name(),
    )
}

fn releases_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("released")
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path())
}

/// Compiles the `.proto` files in one folder of `proto/released`.
fn compile_release(dir: &Path) -> DescriptorPool {
    let files = protox::compile(entries(&dir.join("mpictl/v1")), [dir]).unwrap();
    DescriptorPool::from_file_descriptor_set(files).unwrap()
}

#[test]
fn every_released_declaration_is_unchanged() {
    let current = DescriptorPool::decode(DESCRIPTORS).unwrap();
    for dir in entries(&releases_dir()).filter(|path| path.is_dir()) {
        let released = compile_release(&dir);
        assert!(released.get_service_by_name("mpictl.v1.Jobs").is_some(), "{dir:?} is incomplete");
        let broken = breaking_changes(&released, &current);
        assert!(
            broken.is_empty(),
            "{} has these declarations, which are now missing or different. \
             Put them back, and add new ones beside them:\n{}",
            dir.display(),
            broken.join("\n")
        );
    }
}

#[test]
fn every_earlier_protocol_version_is_recorded() {
    for version in 1..PROTOCOL_VERSION {
        let dir = releases_dir().join(version.to_string());
        assert!(dir.is_dir(), "{} is missing; see the README.md beside it", dir.display());
    }
}

/// A protocol with one of everything, which the tests below edit.
const SAMPLE: &str = r#"syntax = "proto3";
package p;
message Job {
  string name = 1;
  repeated uint32 ranks = 2;
  optional uint32 size = 3;
  map<string, string> labels = 4;
  Node node = 5;
  oneof end { int32 code = 6; int32 signal = 7; }
  bool detached = 8;
  State state = 9;
  message Nested { bytes data = 1; }
}
message Node {}
message Unused {}
enum State { PENDING = 0; RUNNING = 1; }
enum Spare { NONE = 0; }
service Jobs { rpc Get(Node) returns (Job); rpc Watch(Node) returns (stream Job); }
service Idle {}
"#;

/// Returns what is reported when `from` is replaced with `to` in the sample.
fn changes_after_edit(from: &str, to: &str) -> Vec<String> {
    let compile = |source: &str| {
        let file = protox::file::File::from_source("sample.proto", source).unwrap();
        let mut pool = DescriptorPool::new();
        pool.add_file_descriptor_proto(file.file_descriptor_proto().clone()).unwrap();
        pool
    };
    assert!(SAMPLE.contains(from), "the sample has no {from:?}");
    breaking_changes(&compile(SAMPLE), &compile(&SAMPLE.replace(from, to)))
}

/// Checks that each edit is reported, and that the report names the given declaration.
#[track_caller]
fn assert_caught(edits: &[(&str, &str, &str)]) {
    for (from, to, declaration) in edits {
        let reported = changes_after_edit(from, to);
        let is_named = reported.iter().any(|line| line.starts_with(declaration));
        assert!(is_named, "changing {from:?} to {to:?} gave {reported:?}");
    }
}

#[test]
fn a_removed_renamed_or_moved_message_is_caught() {
    assert_caught(&[
        ("message Unused {}", "", "message p.Unused"),
        ("Unused", "Renamed", "message p.Unused"),
        ("Nested", "Renamed", "message p.Job.Nested"),
        ("package p;", "package q;", "message p.Job"),
    ]);
}

#[test]
fn a_removed_renamed_or_renumbered_field_is_caught() {
    assert_caught(&[
        ("string name = 1;", "", "field p.Job.name"),
        ("string name = 1;", "reserved 1;", "field p.Job.name"),
        ("name = 1", "title = 1", "field p.Job.name"),
        ("name = 1", "name = 10", "field p.Job.name"),
        ("data = 1", "data = 2", "field p.Job.Nested.data"),
    ]);
}

#[test]
fn a_retyped_field_is_caught() {
    assert_caught(&[
        ("string name", "bytes name", "field p.Job.name"),
        ("int32 code", "sint32 code", "field p.Job.code"),
        ("Node node", "Unused node", "field p.Job.node"),
        ("State state", "Spare state", "field p.Job.state"),
        ("repeated uint32", "uint32", "field p.Job.ranks"),
        ("string name", "repeated string name", "field p.Job.name"),
        ("optional uint32", "uint32", "field p.Job.size"),
        ("bool detached", "optional bool detached", "field p.Job.detached"),
        ("<string, string>", "<string, bytes>", "field p.Job.LabelsEntry.value"),
    ]);
}

#[test]
fn a_change_of_oneof_membership_is_caught() {
    assert_caught(&[
        ("int32 signal = 7; }", "} int32 signal = 7;", "field p.Job.signal"),
        ("}\n  bool detached = 8;", "bool detached = 8; }", "field p.Job.detached"),
        ("int32 signal", "} oneof other { int32 signal", "field p.Job.signal"),
        ("oneof end", "oneof renamed", "field p.Job.code"),
    ]);
}

#[test]
fn a_removed_renamed_or_renumbered_enum_or_value_is_caught() {
    assert_caught(&[
        ("enum Spare { NONE = 0; }", "", "enum p.Spare"),
        ("Spare", "Renamed", "enum p.Spare"),
        ("RUNNING = 1;", "", "value p.State.RUNNING"),
        ("RUNNING", "ACTIVE", "value p.State.RUNNING"),
        ("RUNNING = 1", "RUNNING = 2", "value p.State.RUNNING"),
    ]);
}

#[test]
fn a_removed_renamed_or_retyped_service_or_method_is_caught() {
    assert_caught(&[
        ("service Idle {}", "", "service p.Idle"),
        ("Jobs", "Renamed", "service p.Jobs"),
        ("rpc Get(Node) returns (Job);", "", "method p.Jobs.Get"),
        ("Get", "Fetch", "method p.Jobs.Get"),
        ("Get(Node)", "Get(Unused)", "method p.Jobs.Get"),
        ("returns (Job)", "returns (Node)", "method p.Jobs.Get"),
        ("Get(Node)", "Get(stream Node)", "method p.Jobs.Get"),
        ("stream Job", "Job", "method p.Jobs.Watch"),
    ]);
}

#[test]
fn additions_and_comments_are_allowed() {
    for (from, to) in [
        ("message Node {}", "// A comment.\nmessage Node { string host = 1; } message Added {}"),
        ("int32 signal = 7;", "int32 signal = 7; string cause = 10;"),
        ("string name = 1;", "oneof first { bool added = 10; } string name = 1;"),
        ("RUNNING = 1;", "RUNNING = 1; ENDED = 2;"),
        ("service Idle {}", "service Idle { rpc Wake(Node) returns (Node); } service Added {}"),
    ] {
        assert_eq!(changes_after_edit(from, to), [""; 0], "{to}");
    }
}
