//! `xpshm bench` and `xpshm memprobe`: what they print and what they catch, never how fast.

mod bench;
mod memprobe;
#[path = "../support/mod.rs"]
mod support;

use serde_json::Value;

use support::Outcome;

const XPSHM: &str = env!("CARGO_BIN_EXE_xpshm");

/// A file of the checkout.
fn source(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

#[track_caller]
fn json(outcome: &Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap_or_else(|error| panic!("{error}: {outcome}"))
}

#[track_caller]
fn list(value: &Value) -> &[Value] {
    value.as_array().expect("a list")
}

#[track_caller]
fn number(value: &Value) -> f64 {
    value.as_f64().expect("a number")
}

#[track_caller]
fn assert_fails_with(outcome: &Outcome, text: &str) {
    assert_ne!(outcome.code, 0, "{outcome}");
    assert!(outcome.output().contains(text), "no `{text}`: {outcome}");
}
