//! The findings, for a person.

use super::findings::Findings;
use super::paths::{Container, Isolation};
use super::verdict::Verdict;

#[derive(Default)]
struct Page(String);

impl Page {
    fn line(&mut self, label: &str, mark: &str, text: &str) {
        self.0 += format!("{label:<16}{mark:<5}{text}").trim_end();
        self.0.push('\n');
    }

    fn finding(&mut self, label: &str, subject: &str, verdict: &Verdict) {
        self.line(label, if verdict.usable { "ok" } else { "no" }, subject);
        self.explanation("cause", verdict);
    }

    fn explanation(&mut self, lead: &str, verdict: &Verdict) {
        if let (Some(reason), Some(remedy)) = (&verdict.reason, &verdict.remedy) {
            self.line("", "", &format!("{lead}: {reason}"));
            self.line("", "", &format!("remedy: {remedy}"));
        }
    }
}

fn joined<const N: usize>(parts: [Option<String>; N]) -> String {
    let parts: Vec<String> = parts.into_iter().flatten().collect();
    match parts.is_empty() {
        true => "none found".into(),
        false => parts.join(", "),
    }
}

pub fn render(findings: &Findings) -> String {
    let mut page = Page::default();
    software(&mut page, findings);
    page.finding(
        "Shared heap",
        &findings.heap.state(),
        &findings.heap.verdict,
    );

    page.0 += "\nPaths between two ranks\n";
    let uses = [
        "small messages, and large ones that no other path takes",
        "zero-copy, for memory that UCX allocates",
        "zero-copy, by process_vm_readv and process_vm_writev",
        "zero-copy, for buffers that are reused",
    ];
    for ((name, verdict), used_for) in findings.paths.by_name().into_iter().zip(uses) {
        page.finding(&format!("  {name}"), used_for, verdict);
    }

    page.0 += "\nIf each rank had its own namespace\n";
    for each in &findings.containers {
        container(&mut page, each, findings);
    }

    page.0.push('\n');
    let subject = match findings.carried.usable {
        true => "would be carried under `xpshm run`",
        false => "would not be carried",
    };
    page.finding("A job", subject, &findings.carried);
    page.0
}

fn software(page: &mut Page, findings: &Findings) {
    let Findings {
        build,
        ucx,
        mpi,
        xpmem,
        plugin,
        ..
    } = findings;
    let features = build.features.join(", ");
    let seen = build.library.unwrap_or("no libxpmem");
    let built = format!(
        "{}, back ends {features}; the build saw {seen}",
        findings.version
    );
    page.line("xpshm", "", &built);
    if !findings.settings.usable {
        page.finding("Settings", "", &findings.settings);
    }
    page.finding("Plugin", &joined([plugin.path.clone()]), &plugin.verdict);
    let subject = joined([ucx.version.clone(), ucx.library.clone()]);
    page.finding("UCX", &subject, &ucx.verdict);
    let version = mpi.version.as_deref().unwrap_or("of unknown version");
    let name = mpi.name.map(|name| format!("{name} {version}"));
    page.finding("MPI", &joined([name, mpi.launcher.clone()]), &mpi.verdict);

    let module = xpmem.module_version.as_ref();
    let subject = joined([
        Some(format!("variant {}", xpmem.variant)),
        xpmem.library.clone(),
        module.map(|version| format!("module {version}")),
    ]);
    // Its cause and remedy follow, under its path.
    page.line(
        "XPMEM",
        if xpmem.verdict.usable { "ok" } else { "no" },
        &subject,
    );
    let points = match findings.switch_points {
        "zen" => "zen: as measured on AMD Zen 3 to Zen 5",
        "zen-huge" => "zen-huge: as measured on AMD Zen 5, for a node that uses huge pages unasked",
        "intel" => "intel: as measured on Ice Lake",
        _ => "ucx: where UCX's own transports have them",
    };
    page.line("Switch points", "", points);
}

fn container(page: &mut Page, container: &Container, findings: &Findings) {
    let label = match container.namespaces {
        Isolation::None => "  none",
        Isolation::User => "  user",
        Isolation::Pid => "  PID",
        Isolation::UserAndPid => "  user and PID",
        Isolation::UserAndNet => "  user and net",
    };
    let Some(paths) = &container.paths else {
        let why = container.not_tried.as_deref().unwrap_or_default();
        return page.line(label, "", &format!("not tried: {why}"));
    };
    if !paths.queue.usable {
        return page.finding(label, "", &paths.queue);
    }
    let working = paths
        .by_name()
        .map(|(name, it)| it.usable.then(|| name.into()));
    page.line(label, "ok", &joined(working));
    for ((name, verdict), (_, outside)) in paths.by_name().into_iter().zip(findings.paths.by_name())
    {
        if verdict != outside {
            page.explanation(&format!("no {name}"), verdict);
        }
    }
}
