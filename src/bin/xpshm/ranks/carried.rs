//! What the plugin's own reports say that it carried.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

/// One report, or the sum of several.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Carried {
    pub variant: String,
    #[serde(default)]
    pub ucx: String,
    pub helped_bytes: u64,
    /// By path.
    pub bytes: BTreeMap<String, u64>,
}

impl Carried {
    pub fn add(&mut self, reports: &[String]) -> Result<()> {
        for report in reports {
            let report: Self = serde_json::from_str(report).context("a report is unreadable")?;
            self.variant = report.variant;
            self.ucx = report.ucx;
            self.helped_bytes += report.helped_bytes;
            for (path, bytes) in report.bytes {
                *self.bytes.entry(path).or_default() += bytes;
            }
        }
        Ok(())
    }

    fn total(&self) -> u64 {
        self.bytes.values().sum()
    }

    /// UCX falls back in silence, and a figure would then be some other transport's.
    pub fn confirm(&self, payload: u64) -> Result<()> {
        let total = self.total();
        ensure!(
            total > 0 && total >= payload,
            "the plugin carried {total} of {payload} bytes; `xpshm doctor` may say why"
        );
        Ok(())
    }
}

impl fmt::Display for Carried {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let share = |bytes: u64| 100.0 * bytes as f64 / self.total().max(1) as f64;
        let mut paths: Vec<_> = self.bytes.iter().filter(|(_, b)| **b > 0).collect();
        paths.sort_by_key(|(_, bytes)| std::cmp::Reverse(**bytes));
        write!(out, "variant {}; path", self.variant)?;
        for (index, (path, &bytes)) in paths.into_iter().enumerate() {
            let comma = if index == 0 { "" } else { "," };
            write!(out, "{comma} {path} {:.1}%", share(bytes))?;
        }
        write!(out, "; helpers copied {:.1}%", share(self.helped_bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_reports() -> Carried {
        let report = r#"{"variant": "none", "pid": 1, "helped_bytes": 40,
            "bytes": {"xpmem": 0, "memfd": 0, "cma": 90, "queue": 10}}"#;
        let mut carried = Carried::default();
        carried.add(&[report.into(), report.into()]).unwrap();
        carried
    }

    #[test]
    fn reports_add_up() {
        assert_eq!(
            two_reports().to_string(),
            "variant none; path cma 90.0%, queue 10.0%; helpers copied 40.0%"
        );
    }

    #[test]
    fn a_fallback_is_noticed() {
        assert!(two_reports().confirm(200).is_ok());
        assert!(two_reports().confirm(201).is_err());
        assert!(Carried::default().confirm(0).is_err());
    }
}
