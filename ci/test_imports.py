"""Runs the check of imports on small crates."""

import tempfile
import unittest
from pathlib import Path

from imports import faults

# `b` uses `a`, so whatever makes `a` use `b` closes a circle.
CRATE = {
    "lib.rs": "mod a; mod b; pub use b::B as Exported;",
    "a.rs": "pub struct A;",
    "b/mod.rs": "mod inner; pub use self::inner::{B, make};",
    "b/inner.rs": "use crate::a::A; pub struct B(A); pub fn make() {}",
}


def check(additions: dict[str, str], *layers: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        for name in CRATE | additions:
            file = Path(folder, name)
            file.parent.mkdir(exist_ok=True)
            file.write_text(CRATE.get(name, "") + "\n" + additions.get(name, ""))
        return "\n".join(faults(Path(folder, "lib.rs"), list(layers))).replace(f"{folder}/", "")


class Imports(unittest.TestCase):
    def test_each_way_to_name_an_item_is_followed_to_its_file(self) -> None:
        for code in [
            "use crate::b::B;",
            "use super::{b::{self, B as C}};",
            "use crate::b::{self as other}; fn f() { other::make() }",
            "use crate::b::*; fn f() { make() }",
            "fn f() -> Vec<super::Exported> { vec![] }",
            "fn f() { let _ = ('\"', self::super::b::make(), '\"'); }",
            "mod inline { use super::super::b::B; }",
            "#[cfg(not(test))] use crate::b::B;",
            "#[cfg(any(test, unix))] use crate::b::B;",
            "#[cfg(test)] use std::{fs, io}; use crate::b::B;",
        ]:
            with self.subTest(code):
                self.assertRegex(check({"a.rs": code}), r"a\.rs:2 uses \S+ of b/inner\.rs")

    def test_tests_comments_and_strings_are_exempt(self) -> None:
        for code in [
            "#[cfg(test)] mod tests { use crate::b::B; }",
            "#[cfg(all(any(test, fuzzing), not(loom)))] mod absent;",
            "/// [`crate::b::B`]",
            'const TEXT: &str = r#"" crate::b::B"#;',
        ]:
            with self.subTest(code):
                self.assertEqual(check({"a.rs": code}), "")

    def test_a_parent_may_re_export_a_child_that_uses_it_but_not_use_that_child(self) -> None:
        child = {"b/inner.rs": "use super::Own;"}
        self.assertEqual(check(child | {"b/mod.rs": "struct Own;"}), "")
        self.assertIn("b/mod.rs:2 uses B", check(child | {"b/mod.rs": "struct Own(B);"}))

    def test_folders_make_a_circle_even_where_no_files_do(self) -> None:
        leaf = {"b/mod.rs": "pub mod leaf;", "b/leaf.rs": "pub struct Leaf;"}
        self.assertIn("a circle", check(leaf | {"a.rs": "use crate::b::leaf::Leaf;"}))

    def test_a_layer_uses_only_lower_ones(self) -> None:
        self.assertEqual(check({}, "b", "a"), "")
        self.assertIn("a is not below b", check({}, "a", "b"))
        self.assertIn("a is not below b", check({}, "a,b"))
        self.assertIn("the folder b is in no layer", check({}, "a"))
        self.assertIn("name c, which is no module", check({}, "b", "a", "c"))


if __name__ == "__main__":
    unittest.main()
