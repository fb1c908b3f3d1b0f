//! How a name of several parts is written as one text.

/// Joins the parts with dots. A part that has a dot or a backtick goes between backticks.
pub fn join_name<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let quote =
        |part: &str| if part.contains(['.', '`']) { format!("`{}`", part.replace('`', "``")) } else { part.into() };
    parts.into_iter().map(quote).collect::<Vec<_>>().join(".")
}
