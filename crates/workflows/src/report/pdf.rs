//! The report through Typst or LaTeX, in the sandbox, where one of them is installed.

use std::io;

use emelex_agent::Url;
use emelex_jobs::quote;
use emelex_sandbox::Folder;
use pulldown_cmark::{Event, HeadingLevel, Tag, TagEnd};

use crate::Result;
use crate::run::Run;

/// How one typesetter spells each part of a document. A pair goes around its content.
struct Dialect {
    programs: &'static [&'static str],
    source: &'static str,
    arguments: &'static str,
    images: &'static [&'static str],
    text: fn(&str) -> String,
    document: [&'static str; 2],
    headings: [[&'static str; 2]; 3],
    strong: [&'static str; 2],
    emphasis: [&'static str; 2],
    code: [&'static str; 2],
    list: [&'static str; 2],
    numbered_list: [&'static str; 2],
    item: [&'static str; 2],
    image: [&'static str; 2],
}

const TYPST: Dialect = Dialect {
    programs: &["typst"],
    source: "report.typ",
    arguments: "compile report.typ",
    images: &["gif", "jpeg", "jpg", "png", "svg"],
    text: |text| format!("#\"{}\";", text.replace('\\', "\\\\").replace('"', "\\\"")),
    document: ["#set page(margin: 2cm, numbering: \"1\")\n", ""],
    headings: [
        ["#heading(level: 1)[", "];\n\n"],
        ["#heading(level: 2)[", "];\n\n"],
        ["#heading(level: 3)[", "];\n\n"],
    ],
    strong: ["#strong[", "];"],
    emphasis: ["#emph[", "];"],
    code: ["#text(font: \"DejaVu Sans Mono\", size: 0.8em)[", "];"],
    list: ["#list(", ");\n\n"],
    numbered_list: ["#enum(", ");\n\n"],
    item: ["[", "],"],
    image: ["#image(\"", "\", width: 85%);"],
};

const GREEK: &str = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi omicron pi rho \
    varsigma sigma tau upsilon phi chi psi omega";

const LATEX: Dialect = Dialect {
    programs: &["xelatex", "pdflatex"],
    source: "report.tex",
    arguments: "-no-shell-escape -interaction=nonstopmode report.tex",
    images: &["jpeg", "jpg", "png"],
    text: |text| {
        let escape = |char: char| match char {
            '\n' => "\\mbox{}\\par ".into(),
            '#' | '$' | '%' | '&' | '_' => format!("\\{char}"),
            '{' | '}' | '\\' | '^' | '~' | '<' | '>' | '|' | '"' | '[' => {
                format!("{{\\ttfamily\\char{}}}", u32::from(char))
            }
            '−' => "$-$".into(),
            'α'..='ω' if char != 'ο' => format!(
                "$\\{}$",
                GREEK.split(' ').nth(char as usize - 'α' as usize).unwrap_or_default()
            ),
            ..='ÿ' | '–' | '—' | '‘' | '’' | '“' | '”' | '…' => char.into(),
            // LaTeX would drop it, and a unit or a relation with it.
            _ => format!("(U+{:04X})", u32::from(char)),
        };
        text.chars().map(escape).collect()
    },
    document: [
        "\\documentclass{article}\\usepackage{graphicx}\\usepackage[margin=2cm]{geometry}\n\\parindent0pt\\parskip6pt\\begin{document}\\raggedright\n",
        "\\end{document}\n",
    ],
    headings: [["\\section*{", "}\n"], ["\\subsection*{", "}\n"], ["\\subsubsection*{", "}\n"]],
    strong: ["\\textbf{", "}"],
    emphasis: ["\\emph{", "}"],
    code: ["{\\small\\ttfamily ", "}"],
    list: ["\\begin{itemize}\n", "\\end{itemize}\n"],
    numbered_list: ["\\begin{enumerate}\n", "\\end{enumerate}\n"],
    item: ["\\item ", "\n"],
    image: ["\\includegraphics[width=.85\\linewidth]{", "}"],
};

pub fn write(run: &Run, markdown: &str) -> Result<()> {
    let target = format!("{}/report.pdf", run.state.folder());
    // A PDF of an earlier report must not stand beside this one.
    let _ = run.files.dir().remove_file(&target);
    let installed = |dialect: &'static Dialect| {
        Some((dialect, dialect.programs.iter().find_map(|it| run.site.sandbox.find_program(it))?))
    };
    let Some((dialect, program)) = [&TYPST, &LATEX].into_iter().find_map(installed) else {
        return Ok(());
    };
    let scratch = tempfile::tempdir_in(run.site.temporary())?;
    let folder = Folder::open(scratch.path())?;
    let base = Url::from_directory_path(run.files.path().join(run.state.folder())).ok();
    let mut count = 0;
    // Figures are copied under plain names, so that no path is read as markup.
    let copy_figure = |address: &str| {
        let path = base.as_ref()?.join(address).ok()?.to_file_path().ok()?;
        let extension = dialect
            .images
            .iter()
            .find(|known| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(known)))?;
        let bytes = run.files.read(path.strip_prefix(run.files.path()).ok()?).ok()?;
        count += 1;
        Some(format!("figure{count}.{extension}")).filter(|name| folder.write(name, bytes).is_ok())
    };
    folder.write(dialect.source, dialect.render(markdown, copy_figure))?;
    let command =
        format!("cd {} && {} {}", quote(folder.path()), quote(program), dialect.arguments);
    // LaTeX reports a failure for much that it still typesets.
    let (_, output) = run.site.run(&command, &run.assistant.cancel)?;
    Ok(run.files.write(target, folder.read("report.pdf").map_err(|_| io::Error::other(output))?)?)
}

impl Dialect {
    fn render(
        &self,
        markdown: &str,
        mut copy_figure: impl FnMut(&str) -> Option<String>,
    ) -> String {
        let heading = |level: HeadingLevel| self.headings[(level as usize).min(3) - 1];
        let around = |tag: TagEnd| match tag {
            TagEnd::Heading(level) => heading(level),
            TagEnd::Strong => self.strong,
            TagEnd::Emphasis => self.emphasis,
            TagEnd::CodeBlock => self.code,
            TagEnd::List(false) => self.list,
            TagEnd::List(true) => self.numbered_list,
            TagEnd::Item => self.item,
            _ => ["", ""],
        };
        let (mut source, mut is_in_image, mut is_first_cell) =
            (self.document[0].to_owned(), false, true);
        for event in super::parse(markdown) {
            source += &match event {
                Event::Start(Tag::Image { dest_url, .. }) => {
                    is_in_image = true;
                    copy_figure(&dest_url).map(|name| self.image.join(&name)).unwrap_or_default()
                }
                Event::End(TagEnd::Image) => {
                    is_in_image = false;
                    continue;
                }
                _ if is_in_image => continue,
                Event::Start(Tag::TableCell) if !std::mem::take(&mut is_first_cell) => {
                    (self.text)(" · ")
                }
                Event::Start(tag) => around(tag.to_end())[0].into(),
                Event::End(
                    tag @ (TagEnd::Paragraph
                    | TagEnd::CodeBlock
                    | TagEnd::TableHead
                    | TagEnd::TableRow),
                ) => {
                    is_first_cell = true;
                    format!("{}\n\n", around(tag)[1])
                }
                Event::End(tag) => around(tag)[1].into(),
                Event::Code(text) => self.code.join(&(self.text)(&text)),
                Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => {
                    (self.text)(&text)
                }
                _ => " ".into(),
            };
        }
        source + self.document[1]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_and_no_letter_is_lost() {
        let text = r#"5 μm ≤ \input{x} #read("y")"#;
        assert_eq!((TYPST.text)(text), r##"#"5 μm ≤ \\input{x} #read(\"y\")";"##);
        let latex = (LATEX.text)(text);
        assert!(latex.starts_with(r"5 $\mu$m (U+2264) {\ttfamily\char92}input"), "{latex}");
    }
}
