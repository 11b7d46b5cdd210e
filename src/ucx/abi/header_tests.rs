//! Holds `sys` and the release table against UCX's real headers, as bindgen reads them.
//!
//! Packages have only the public headers. To check the internal ones too, set `XPSHM_UCX_SOURCES`
//! to a folder of source trees named `ucx-1.13` and so on, and run `ci/test sources`.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::Command;

use super::release::{InternalOp, MdOp, RELEASES, Release};
use super::*;

#[path = "../../../xpmem-shim/tests/support/real.rs"]
mod real;

const PUBLIC: &[&str] = &[
    "uct/api/uct.h",
    "ucp/api/ucp.h",
    "uct/api/version.h",
    "ucs/config/parser.h",
    "ucs/type/class.h",
];
const INTERNAL: &[&str] = &[
    "uct/api/v2/uct_v2.h",
    "uct/base/uct_md.h",
    "uct/base/uct_iface.h",
    "ucp/core/ucp_request.h",
    "ucp/proto/proto_multi.h",
    "ucp/tag/eager.h",
];

/// The releases that `ci/setup` installs, and their prefixes. conda-forge never built 1.21, and 1.23
/// is UCX's master.
fn installed() -> impl DoubleEndedIterator<Item = (&'static Release, PathBuf)> {
    let prefix = |minor| real::real_prefix().with_file_name(format!("ucx-1.{minor}"));
    RELEASES
        .iter()
        .filter(|release| ![21, 23].contains(&release.minor))
        .map(move |release| (release, prefix(release.minor)))
}

/// What we believe of one release: C expressions that must be true there.
struct Claims {
    minor: u32,
    conditions: Vec<String>,
}

impl Claims {
    fn holds(&mut self, condition: String) {
        self.conditions.push(condition);
    }

    fn offset(&mut self, of: &str, field: &str, ours: usize) {
        self.holds(format!("offsetof({of}, {field}) == {ours}"));
    }

    fn field(&mut self, of: &str, field: &str, offset: usize, size: usize) {
        self.offset(of, field, offset);
        self.holds(format!("sizeof((({of} *)0)->{field}) == {size}"));
    }
}

fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

/// Claims each field's offset and size. `ours = "theirs"` renames; `@ 22` is the first release.
macro_rules! fields {
    ($claims:ident, $ours:ty, $theirs:literal: $($($field:ident).+ $(= $name:literal)? $(@ $since:literal)?),+) => {$(
        if $claims.minor >= [0 $(, $since)?].into_iter().max().unwrap() {
            let name = [stringify!($($field).+) $(, $name)?].into_iter().next_back().unwrap();
            let size = size_of_field(|value: &$ours| &value.$($field).+);
            $claims.field($theirs, name, offset_of!($ours, $($field).+), size);
        }
    )+};
}

/// Claims the offsets that a part of the release table gives, where it gives one.
macro_rules! offsets {
    ($claims:ident, $layout:expr, $theirs:expr, $prefix:expr; $($field:ident),+) => {$(
        if let Some(offset) = Option::<usize>::from($layout.$field) {
            $claims.offset($theirs, &format!("{}{}", $prefix, stringify!($field)), offset);
        }
    )+};
}

#[rustfmt::skip]
fn claim_public(claims: &mut Claims, release: &Release) {
    fields!(claims, ListLink, "ucs_list_link_t": prev, next);
    fields!(claims, Class, "ucs_class_t": name, size);
    fields!(claims, ConfigEntry, "ucs_config_global_list_entry_t": name, prefix, table, size);
    fields!(claims, ComponentAttr, "uct_component_attr_t": field_mask, name, md_resource_count);
    fields!(claims, Iov, "uct_iov_t": buffer, length, memh, stride, count);
    fields!(claims, Completion, "uct_completion_t": func, count, status);
    fields!(claims, PendingReq, "uct_pending_req_t": func);
    fields!(claims, RecvDesc, "uct_recv_desc_t": cb);
    fields!(claims, BaseEp, "uct_ep_t": iface);
    fields!(claims, BaseIface, "uct_iface_t": ops);
    fields!(claims, IfaceParams, "uct_iface_params_t":
        field_mask, stats_root, rx_headroom, err_handler, am_alignment, am_align_offset, features);
    fields!(claims, EpParams, "uct_ep_params_t":
        field_mask, iface, user_data, dev_addr, iface_addr, dev_addr_length @ 18, iface_addr_length @ 18);
    fields!(claims, IfaceAttr, "uct_iface_attr_t":
        put = "cap.put", get = "cap.get", am = "cap.am", tag = "cap.tag", atomic32 = "cap.atomic32",
        atomic64 = "cap.atomic64", flags = "cap.flags", event_flags = "cap.event_flags", device_addr_len,
        iface_addr_len, ep_addr_len, max_conn_priv, listen_sockaddr, overhead, bandwidth, latency, priority,
        max_num_eps, dev_num_paths, ctl_device @ 22);
    fields!(claims, RmaCaps, "typeof(((uct_iface_attr_t *)0)->cap.put)":
        max_short, max_bcopy, min_zcopy, max_zcopy, opt_zcopy_align, align_mtu, max_iov);
    fields!(claims, RmaCaps, "typeof(((uct_iface_attr_t *)0)->cap.get)":
        max_short, max_bcopy, min_zcopy, max_zcopy, opt_zcopy_align, align_mtu, max_iov);
    fields!(claims, AmCaps, "typeof(((uct_iface_attr_t *)0)->cap.am)":
        max_short, max_bcopy, min_zcopy, max_zcopy, opt_zcopy_align, align_mtu, max_hdr, max_iov);
    fields!(claims, AtomicCaps, "typeof(((uct_iface_attr_t *)0)->cap.atomic64)": op_flags, fop_flags);
    claims.offset("uct_ppn_bandwidth_t", "dedicated", 0);
    claims.offset("ucs_linear_func_t", "c", 0);
    claims.offset("uct_pending_req_t", "priv", offset_of!(PendingReq, next));
    claims.holds(format!("sizeof(uct_pending_req_t) >= {}", size_of::<PendingReq>()));
    claims.holds(format!("sizeof(uct_iov_t) == {}", size_of::<Iov>()));
    claims.holds(format!("sizeof(uct_iface_attr_t) == {}", size_of::<IfaceAttr>()));
    claims.holds(format!("UCT_INVALID_RKEY == {}UL", flags::UCT_INVALID_RKEY));
    for (index, name) in declared_iface_ops().enumerate() {
        claims.offset("uct_iface_ops_t", name, index * size_of::<Function>());
    }

    fields!(claims, ucp::RequestParams, "ucp_request_param_t": op_attr_mask, flags, request, cb, datatype);
    fields!(claims, ucp::EpAttr, "ucp_ep_attr_t": field_mask,
        entries = "transports.entries" @ 14, num_entries = "transports.num_entries" @ 14, entry_size = "transports.entry_size" @ 14);
    macro_rules! constants {
        ($($name:ident),+) => {$(claims.holds(format!("{} == {}", stringify!($name), ucp::$name));)+};
    }
    constants!(UCP_OP_ATTR_FIELD_REQUEST, UCP_OP_ATTR_FIELD_DATATYPE, UCP_OP_ATTR_FLAG_FAST_CMPL, UCP_OP_ATTR_FLAG_MULTI_SEND);
    constants!(UCP_DATATYPE_CLASS_MASK, UCP_DATATYPE_SHIFT);
    claims.holds("UCP_DATATYPE_CONTIG == 0".into());
    if release.minor >= 14 {
        constants!(UCP_EP_ATTR_FIELD_TRANSPORTS);
        claims.offset("ucp_transport_entry_t", "transport_name", 0);
    }

    // The words that `config::table` writes for each setting.
    let parser = ["read", "write", "clone", "release", "help"].into_iter().chain(release.parser_has_doc.then_some("doc")).chain(["arg"]);
    let words: Vec<_> = ["name", "dfl_value", "doc", "offset"].map(String::from).into_iter().chain(parser.map(|name| format!("parser.{name}"))).collect();
    for (index, name) in words.iter().enumerate() {
        claims.field("ucs_config_field_t", name, index * 8, 8);
    }
    claims.holds(format!("sizeof(ucs_config_field_t) == {}", words.len() * 8));
}

fn declared_iface_ops() -> impl Iterator<Item = &'static str> {
    between(include_str!("ops.rs"), "\niface_ops! {", "}").split_whitespace()
}

#[rustfmt::skip]
fn claim_internal(claims: &mut Claims, release: &Release) {
    fields!(claims, MdBase, "struct uct_md": ops, component);
    fields!(claims, AmHandler, "uct_am_handler_t": cb, arg, flags);
    fields!(claims, BaseIface, "uct_base_iface_t": internal_ops, md, worker, am, am_tracer, am_tracer_arg, err_handler);
    fields!(claims, IsReachableParams, "uct_iface_is_reachable_params_t":
        field_mask @ 15, device_addr @ 15, iface_addr @ 15, info_string @ 15, info_string_length @ 15, scope @ 15,
        device_addr_length @ 18, iface_addr_length @ 18);
    fields!(claims, IsConnectedParams, "uct_ep_is_connected_params_t": field_mask @ 16, device_addr @ 16, iface_addr @ 16);
    fields!(claims, ucp::PackContext, "ucp_proto_multi_pack_ctx_t": req, max_payload);
    claims.field("ucp_request_t", "id", offset_of!(ucp::PackContext, max_payload), 8);
    for header in ["ucp_request_data_hdr_t", "ucp_eager_middle_hdr_t"] {
        claims.holds(format!("sizeof({header}) == {}", ucp::FRAGMENT_HEADER_BYTES));
    }
    fields!(claims, MemRegParams, "uct_md_mem_reg_params_t": field_mask @ 14, flags @ 14);
    fields!(claims, MemDeregParams, "uct_md_mem_dereg_params_t": field_mask, flags, memh, comp);
    fields!(claims, MkeyPackParams, "uct_md_mkey_pack_params_t": field_mask, flags);
    fields!(claims, IfaceAttrV2, "uct_iface_attr_v2_t":
        field_mask @ 22, max_put_sgl_zcopy_count @ 22, max_get_sgl_zcopy_count @ 23, cap_flags = "cap.flags" @ 23);
    if release.minor == 22 {
        claims.offset("uct_iface_attr_v2_t", "cap.flags", 16);
        claims.holds("UCT_IFACE_ATTR_FIELD_MAX_PUT_SGL_ZCOPY_COUNT == 1 && UCT_IFACE_ATTR_FIELD_CAP_FLAGS == 2".into());
    }
    fields!(claims, PerfAttr, "uct_perf_attr_t": field_mask, operation, send_pre_overhead, send_post_overhead, recv_overhead, bandwidth);
    claims.holds(format!("sizeof(uct_iface_config_t) == {IFACE_CONFIG_SIZE}"));
    claims.holds(format!("sizeof(uct_base_iface_t) + sizeof(void *) <= {}", size_of::<BaseIface>()));
    claims.holds(format!("sizeof(uct_base_ep_t) + sizeof(void *) == {}", size_of::<BaseEp>()));

    offsets!(claims, release.component, "uct_component_t", ""; rkey_compare, md_config, cm_config, tl_list, list, flags, md_vfs_init);
    claims.offset("uct_tl_t", "list", release.tl_list);
    // What `component::register` takes to be the same in every release.
    for (index, name) in ["query_md_resources", "md_open", "cm_open", "rkey_unpack", "rkey_ptr", "rkey_release"].iter().enumerate() {
        claims.offset("uct_component_t", name, 16 + index * 8);
    }
    for (index, name) in ["query_devices", "iface_open", "config"].iter().enumerate() {
        claims.offset("uct_tl_t", name, 16 + index * 8);
    }
    claims.holds("sizeof(uct_component_t) <= 256 && sizeof(uct_tl_t) <= 104".into());

    let (md_attr, cap) = if release.minor == 13 { ("uct_md_attr_t", "cap.") } else { ("uct_md_attr_v2_t", "") };
    offsets!(claims, release.md_attr, md_attr, cap;
        max_alloc, max_reg, flags, reg_mem_types, reg_nonblock_mem_types, cache_mem_types, alloc_mem_types, access_mem_types);
    offsets!(claims, release.md_attr, md_attr, ""; reg_cost, rkey_packed_size, local_cpus, reg_alignment);
    claims.holds(format!("sizeof({md_attr}) >= {}", release.md_attr.unzeroed_size.unwrap_or(release.md_attr.end())));

    let perf = release.perf;
    for (name, field) in [("path_bandwidth", perf.path_bandwidth), ("latency", Some(perf.latency)), ("max_inflight_eps", Some(perf.max_inflight_eps)), ("flags", perf.flags)] {
        if let Some(field) = field {
            claims.offset("uct_perf_attr_t", name, field.offset);
            claims.holds(format!("UCT_PERF_ATTR_FIELD_{} == 1UL << {}", name.to_uppercase(), field.bit));
        }
    }
    claims.holds(format!("sizeof(uct_perf_attr_t) == {}", perf.flags.unwrap_or(perf.max_inflight_eps).offset + 8));
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    let (_, rest) = text
        .split_once(start)
        .unwrap_or_else(|| panic!("no {start}"));
    rest.split_once(end).unwrap().0
}

/// bindgen's Rust for one release, without white space, and what was found wrong in it.
struct Headers {
    minor: u32,
    rust: String,
    constants: BTreeMap<String, i128>,
    faults: Vec<String>,
}

impl Headers {
    fn read(files: &[&str], folders: &[PathBuf], claims: &Claims) -> Self {
        let mut probe = String::from("#include <stddef.h>\n");
        for file in files {
            writeln!(probe, "#include <{file}>").unwrap();
        }
        for (index, condition) in claims.conditions.iter().enumerate() {
            writeln!(probe, "enum {{ UCT_CLAIM_{index} = ({condition}) }};").unwrap();
        }
        // bindgen cannot work out a macro such as `UCS_BIT(3)`, but can a constant made from it.
        for (name, _) in declared_constants() {
            writeln!(
                probe,
                "#ifdef {name}\nconst unsigned long UCT_MACRO_{name} = {name};\n#endif"
            )
            .unwrap();
        }
        let bindings = bindgen::builder()
            .header_contents("probe.h", &probe)
            .clang_args(
                folders
                    .iter()
                    .map(|folder| format!("-isystem{}", folder.display())),
            )
            .clang_args(["-D_GNU_SOURCE", "-DENABLE_DEBUG_DATA=0"])
            .allowlist_var("UC[ST]_.*")
            .allowlist_type("uc[st]_.*")
            .prepend_enum_name(false)
            .generate_comments(false)
            .layout_tests(false)
            .formatter(bindgen::Formatter::None)
            .generate()
            .unwrap_or_else(|error| panic!("UCX 1.{}: {error}", claims.minor));
        let rust: String = bindings.to_string().split_whitespace().collect();
        let constant = |item: &str| {
            let (name, value) = item.split_once(';')?.0.split_once('=')?;
            let name = name.split_once(':')?.0.trim_start_matches("UCT_MACRO_");
            Some((name.to_owned(), value.parse().ok()?))
        };
        let constants = rust
            .split("pubconst")
            .skip(1)
            .filter_map(constant)
            .collect();
        let mut headers = Self {
            minor: claims.minor,
            rust,
            constants,
            faults: Vec::new(),
        };
        for (index, condition) in claims.conditions.iter().enumerate() {
            headers.expect(
                headers.constants[&format!("UCT_CLAIM_{index}")] == 1,
                condition,
            );
        }
        headers
    }

    fn expect(&mut self, holds: bool, what: &str) {
        if !holds {
            self.faults
                .push(format!("UCX 1.{}: not so: {what}", self.minor));
        }
    }

    /// Checks those of our constants that this release has, and gives the names of the others.
    fn check_constants(&mut self) -> Vec<String> {
        let mut absent = Vec::new();
        for (name, ours) in declared_constants() {
            match self.constants.get(&name) {
                // It was bit 1 there. UCP asks for it only of a domain that offers it, as ours do not.
                Some(_) if self.minor == 14 && name == "UCT_MD_MKEY_PACK_FLAG_EXPORT" => {}
                // Their struct is another, which `QueryV2For20` or `QueryV2For22` serves.
                _ if self.minor < 23 && name.starts_with("UCT_IFACE_ATTR_FIELD_") => {}
                Some(&theirs) => self.expect(ours == theirs, &format!("{name} == {ours}")),
                None => {
                    self.check_bit_is_free(&name, ours);
                    absent.push(name);
                }
            }
        }
        absent
    }

    /// A field that this release lacks must not have lent its bit in the mask to another.
    fn check_bit_is_free(&mut self, name: &str, bit: i128) {
        let Some((family, _)) = name.split_once("_FIELD_") else {
            return;
        };
        let family = format!("{family}_FIELD_");
        let taken = self
            .constants
            .iter()
            .any(|(other, &value)| other.starts_with(&family) && value == bit);
        self.expect(!taken, &format!("the bit of {name} is free"));
    }

    /// The names in a table of functions, each with its number of arguments.
    fn functions(&self, table: &str) -> Vec<(String, usize)> {
        let fields = between(&self.rust, &format!("pubstruct{table}{{"), "}").split_terminator(',');
        let function = |field: &str| {
            let (name, alias) = field.strip_prefix("pub").unwrap().split_once(':').unwrap();
            (name.to_owned(), self.arguments(alias))
        };
        fields.map(function).collect()
    }

    fn arguments(&self, alias: &str) -> usize {
        between(
            between(&self.rust, &format!("pubtype{alias}="), ";"),
            "fn(",
            ")",
        )
        .split_terminator(',')
        .count()
    }

    /// `ours` has, for each place, the name and argument count that our function is written for.
    fn check_table(&mut self, table: &str, ours: Vec<Option<(&str, usize)>>) {
        let theirs = self.functions(table);
        self.expect(
            ours.len() == theirs.len(),
            &format!("{table} has {} functions: {theirs:?}", ours.len()),
        );
        for (ours, (name, arguments)) in ours.into_iter().zip(theirs) {
            let fits = ours.is_none_or(|ours| ours == (&name, arguments));
            self.expect(
                fits,
                &format!("{ours:?} fits {table}.{name}, of {arguments} arguments"),
            );
        }
    }

    fn check_tables(&mut self, release: &Release) {
        self.check_table(
            "uct_md_ops",
            release.md_ops.iter().map(md_function).collect(),
        );
        self.check_table(
            "uct_iface_internal_ops",
            release.internal_ops.iter().map(internal_function).collect(),
        );
        let has_params = self.arguments("uct_component_rkey_unpack_func_t") == 5;
        self.expect(
            has_params == release.rkey_unpack_has_params,
            "rkey_unpack_has_params",
        );
    }
}

fn md_function(op: &MdOp) -> Option<(&'static str, usize)> {
    Some(match op {
        MdOp::Close => ("close", 1),
        MdOp::Query => ("query", 2),
        MdOp::MemAlloc13 => ("mem_alloc", 7),
        MdOp::MemAlloc19 => ("mem_alloc", 8),
        MdOp::MemFree => ("mem_free", 2),
        MdOp::MemReg13 | MdOp::MemReg14 => ("mem_reg", 5),
        MdOp::MemDereg => ("mem_dereg", 2),
        MdOp::MkeyPack13 => ("mkey_pack", 4),
        MdOp::MkeyPack16 => ("mkey_pack", 6),
        MdOp::No => ("is_sockaddr_accessible", 3),
        MdOp::Unsupported => return None,
    })
}

fn internal_function(op: &InternalOp) -> Option<(&'static str, usize)> {
    Some(match op {
        InternalOp::QueryV2For20 | InternalOp::QueryV2For22 | InternalOp::QueryV2For23 => {
            ("iface_query_v2", 2)
        }
        InternalOp::EstimatePerf => ("iface_estimate_perf", 2),
        InternalOp::VfsRefresh => ("iface_vfs_refresh", 1),
        InternalOp::EpInvalidate => ("ep_invalidate", 2),
        InternalOp::IsReachableV2 => ("iface_is_reachable_v2", 2),
        InternalOp::EpIsConnected => ("ep_is_connected", 2),
        InternalOp::EpPutSglZcopy => ("ep_put_sgl_zcopy", 10),
        InternalOp::EpGetSglZcopy => ("ep_get_sgl_zcopy", 10),
        InternalOp::Unsupported => return None,
    })
}

/// Our constants under UCX's names. They are read from the source, so that none can be left out.
fn declared_constants() -> Vec<(String, i128)> {
    let mut prefix = "";
    let mut constants = Vec::new();
    for line in include_str!("flags.rs")
        .lines()
        .chain(include_str!("status.rs").lines())
    {
        if line.starts_with("/// `") && line.contains("*`") {
            prefix = between(line, "`", "*");
        } else if line == "}" {
            prefix = "";
        } else if line.trim_start().starts_with("pub const ") {
            let (name, value) = (between(line, "const ", ":"), between(line, "= ", ";"));
            let number = |text: &str| text.parse::<i128>().unwrap_or_else(|_| panic!("{line}"));
            constants.push(
                match (value.strip_prefix("Self("), value.strip_prefix("1 << ")) {
                    // bindgen cannot work this one out, so `claim_public` has it.
                    _ if name == "UCT_INVALID_RKEY" => continue,
                    (Some(status), _) => {
                        let prefix = if status.starts_with('-') {
                            "UCS_ERR_"
                        } else {
                            "UCS_"
                        };
                        (
                            format!("{prefix}{name}"),
                            number(status.trim_end_matches(')')),
                        )
                    }
                    (_, Some(bit)) => (format!("{prefix}{name}"), 1 << number(bit)),
                    _ => (format!("{prefix}{name}"), number(value)),
                },
            );
        }
    }
    constants
}

fn assert_no_faults(all: Vec<Headers>) {
    let faults: Vec<_> = all.into_iter().flat_map(|headers| headers.faults).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn the_public_headers_of_each_release_agree() {
    let check = |(release, prefix): (&Release, PathBuf)| {
        let mut claims = Claims {
            minor: release.minor,
            conditions: vec![format!("UCT_VERNO_MINOR == {}", release.minor)],
        };
        claim_public(&mut claims, release);
        let mut headers = Headers::read(PUBLIC, &[prefix.join("include")], &claims);
        let absent = headers.check_constants();
        headers.expect(
            absent.len() < declared_constants().len() / 2,
            "most constants are public",
        );
        headers
    };
    assert_no_faults(installed().map(check).collect());
}

#[test]
#[ignore = "needs UCX's sources"]
fn sources_of_each_release_have_the_internal_headers_that_we_expect() {
    let sources = std::env::var_os("XPSHM_UCX_SOURCES").map(PathBuf::from);
    let sources = sources.expect("XPSHM_UCX_SOURCES names a folder of UCX's sources");
    // A source tree lacks the version header that configure makes, and any one will do.
    let generated = installed().next_back().unwrap().1.join("include");
    let check = |release: &Release| {
        let tree = sources.join(format!("ucx-1.{}/src", release.minor));
        assert!(tree.is_dir(), "{} is missing", tree.display());
        let mut claims = Claims {
            minor: release.minor,
            conditions: Vec::new(),
        };
        claim_public(&mut claims, release);
        claim_internal(&mut claims, release);
        let mut headers = Headers::read(
            &[PUBLIC, INTERNAL].concat(),
            &[tree, generated.clone()],
            &claims,
        );
        headers.check_tables(release);
        let absent = headers.check_constants();
        headers.expect(
            absent.contains(&"UCT_MD_FLAG_INVALIDATE_RMA".into()) != release.has_invalidate_rma,
            "has_invalidate_rma",
        );
        let is_newest = RELEASES.iter().all(|other| other.minor <= release.minor);
        headers.expect(
            !is_newest || absent.is_empty(),
            &format!("it has {absent:?}"),
        );
        headers
    };
    assert_no_faults(RELEASES.iter().map(check).collect());
}

#[test]
fn each_library_exports_the_signs_of_its_own_release() {
    for (release, prefix) in installed() {
        let listing = Command::new("nm")
            .args(["-Dj", "--defined-only"])
            .args(["lib/libuct.so.0", "lib/libucs.so.0"].map(|file| prefix.join(file)))
            .output()
            .unwrap()
            .stdout;
        let exports = |marker: &std::ffi::CStr| {
            listing
                .split(|&byte| byte == b'\n')
                .any(|symbol| symbol == marker.to_bytes())
        };
        let found = super::signs::identify(None, exports);
        assert_eq!(found.map(|found| found.minor), Ok(release.minor));
    }
}
