//! The form of each finding.

use serde::{Deserialize, Serialize};

use crate::launch::LeftOut;

/// Whether something works.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub usable: bool,
    pub reason: Option<String>,
    pub remedy: Option<String>,
}

impl Verdict {
    pub fn yes() -> Self {
        Self {
            usable: true,
            reason: None,
            remedy: None,
        }
    }

    pub fn no(reason: impl ToString, remedy: impl ToString) -> Self {
        Self {
            usable: false,
            reason: Some(reason.to_string()),
            remedy: Some(remedy.to_string()),
        }
    }
}

impl From<LeftOut> for Verdict {
    fn from(why: LeftOut) -> Self {
        Self::no(why.cause, why.remedy)
    }
}
