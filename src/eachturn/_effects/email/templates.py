"""Renders an email's subject, text and HTML from the app's Jinja2 templates.

Each locale has two Jinja2 environments: one escapes, and renders the HTML, and the other renders the subject and the
text. So escaping follows the part that is rendered and not a file's name, and a .txt file that HTML includes or
imports is escaped too. An environment compiles each file once, and lasts as long as the function is warm.

An error names the file, the line and a name from the template's source. It never quotes the data.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, MutableMapping
from functools import lru_cache, partial
from threading import Lock
from traceback import walk_tb
from types import BuiltinMethodType
from typing import Any

import jinja2
from babel import Locale
from jinja2 import meta, nodes

from eachturn._effects.email import unsubscribe
from eachturn._effects.email.message import Content
from eachturn._effects.email.template_files import FOLDER, HTML, SUBJECT, TEXT, TemplateFiles, fallbacks
from eachturn._effects.email.template_filters import UnfitValue, filters_for, known_locale
from eachturn.errors import EachturnError, InvalidEmail, SetupError, suggestion

# The filter that `_make_strict` puts around each value that is printed or formatted.
_REQUIRED = "eachturn_required"
_FORMATTERS = frozenset(filters_for(Locale("en")))


class BrokenTemplate(SetupError):
    """A file that cannot be compiled."""

    def __init__(self, file: str, line: int, reason: str) -> None:
        super().__init__(f"The template {FOLDER}/{file}, line {line}, cannot be compiled: {reason}")


class _MissingValue(jinja2.UndefinedError):
    def __init__(self, name: object, _jinjas_message: str = "") -> None:
        super().__init__()
        self.name = name


class _Undefined(jinja2.StrictUndefined):
    """Raises an error that holds the missing name by itself. Jinja2's own message may quote the data."""

    def __init__(self, hint: str | None = None, obj: Any = None, name: str | None = None, exc: Any = None) -> None:
        raising: Any = partial(_MissingValue, name)
        super().__init__(hint, obj, name, raising)


def _required(value: object, name: str | None) -> object:
    """Refuses what would be printed as "None", or as a method, such as `row.values` of a row with no such column."""
    if type(value) is str:
        return value
    # An undefined value that has no name here, such as `row["total"]`, raises with its own when it is used.
    if value is None or isinstance(value, BuiltinMethodType) or (name and isinstance(value, _Undefined)):
        raise _MissingValue(name)
    return value


def _default(value: object, default_value: object = "", boolean: bool = False) -> object:
    """Jinja2's filter `default`, for which None is missing too."""
    return default_value if value is None or isinstance(value, jinja2.Undefined) or (boolean and not value) else value


def _name_of(node: nodes.Node) -> str | None:
    """The expression as its template spells it, if it is a name such as `invoice.total`."""
    if isinstance(node, nodes.Getattr):
        return ".".join(filter(None, [_name_of(node.node), node.attr]))
    return node.name if isinstance(node, nodes.Name) else None


def _make_strict(tree: nodes.Template) -> None:
    def required(node: nodes.Expr) -> nodes.Expr:
        if isinstance(node, nodes.TemplateData | nodes.Const):
            return node
        return nodes.Filter(node, _REQUIRED, [nodes.Const(_name_of(node))], [], None, None, lineno=node.lineno)

    for call in list(tree.find_all(nodes.Filter)):
        if call.name in _FORMATTERS and call.node is not None:
            call.node, call.args = required(call.node), list(map(required, call.args))
            for keyword in call.kwargs:
                keyword.value = required(keyword.value)
        # Most other filters would turn None into text.
        elif call.name not in ("default", "d", "tojson") and call.node is not None:
            call.node = required(call.node)
    for joined in list(tree.find_all(nodes.Concat)):
        joined.nodes = list(map(required, joined.nodes))
    for output in list(tree.find_all(nodes.Output)):
        output.nodes = list(map(required, output.nodes))


def _mark_links(tree: nodes.Template) -> None:
    """Finds SES's placeholder where the author has hidden it from Jinja2, in a `raw` block or in quotes."""
    for literal in tree.find_all(nodes.TemplateData):
        literal.data = unsubscribe.marked(literal.data)
    for constant in tree.find_all(nodes.Const):
        if isinstance(constant.value, str):
            constant.value = unsubscribe.marked(constant.value)


class _Environment(jinja2.Environment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Prefers a dict's item to its method, so that `order.items` is the order's column."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


class _LocaleLoader(jinja2.BaseLoader):
    """Loads each name, a layout's too, from the first of a locale's folders that has it."""

    def __init__(self, files: TemplateFiles, folders: tuple[str, ...]) -> None:
        self._files, self._folders = files, folders
        self._compiled: dict[str, jinja2.Template] = {}
        self._lock = Lock()

    def load(
        self, environment: jinja2.Environment, name: str, globals: MutableMapping[str, Any] | None = None
    ) -> jinja2.Template:
        if (file := self._files.find(name, self._folders)) is None:
            raise jinja2.TemplateNotFound(name)
        with self._lock:
            if file not in self._compiled:
                self._compiled[file] = self._compile(environment, file, globals or {})
            return self._compiled[file]

    def _compile(self, environment: jinja2.Environment, file: str, names: MutableMapping[str, Any]) -> jinja2.Template:
        path = self._files.paths[file]
        try:
            tree = environment.parse(path.read_text(encoding="utf-8-sig"))
            # Jinja2 would report an unknown filter inside an `if` only when a row comes to it.
            for call in tree.find_all(nodes.Filter):
                if call.name not in environment.filters:
                    hint = suggestion(call.name, environment.filters)
                    raise BrokenTemplate(file, call.lineno, f"there is no filter {call.name!r}.{hint}")
            _mark_links(tree)
            _make_strict(tree)
            code = environment.compile(tree.set_environment(environment), file, str(path))  # type: ignore[call-overload]
        except jinja2.TemplateSyntaxError as error:
            raise BrokenTemplate(file, error.lineno, f"{str(error.message).rstrip('.')}.") from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise BrokenTemplate(file, line, "it is not UTF-8. Save it in that encoding.") from None
        return environment.template_class.from_code(environment, code, names)


class EmailTemplates:
    """An app's templates, for all the threads of a warm function."""

    def __init__(self, files: TemplateFiles) -> None:
        self._files = files
        self._environments: dict[tuple[tuple[str, ...], Locale, bool], jinja2.Environment] = {}
        # Bounded, since rows may hold any number of locales.
        self._parts = lru_cache(maxsize=512)(self._find_parts)

    def _environment(self, folders: tuple[str, ...], locale: Locale, *, escapes: bool) -> jinja2.Environment:
        if (key := (folders, locale, escapes)) not in self._environments:
            made = _Environment(
                loader=_LocaleLoader(self._files, folders),
                autoescape=escapes,
                undefined=_Undefined,
                trim_blocks=True,
                lstrip_blocks=True,
                auto_reload=False,
            )
            made.filters |= filters_for(locale) | {_REQUIRED: _required, "default": _default, "d": _default}
            made.globals["lang"] = str(locale).replace("_", "-")
            self._environments.setdefault(key, made)
        return self._environments[key]

    def _find_parts(self, name: str, locale: str, default: str) -> list[jinja2.Template | None]:
        """Returns the templates of the subject, the text and the HTML."""
        files = self._files
        if (usual := known_locale(default)) is None:
            raise SetupError(f"The Email's locale is {default!r}. Give a locale, such as 'en_GB' or 'pt'.")
        # An email that falls back to the default language takes that language's dates and numbers too.
        if not (files.folders_for(locale) or fallbacks(locale)[-1:] == fallbacks(default)[-1:]):
            locale = default
        folders = tuple(dict.fromkeys(files.folders_for(locale) + files.folders_for(default)))
        subject, text, html = (files.find(name + part, folders) for part in (SUBJECT, TEXT, HTML))
        if not (subject and (text or html)):
            raise SetupError(
                f"The app has no email template {name!r:.80}.{suggestion(name, files.names)} Its package needs "
                f"{FOLDER}/NAME{SUBJECT}, and NAME{TEXT} or NAME{HTML} beside it."
            )
        environment = partial(self._environment, folders, known_locale(locale) or usual)
        return [
            environment(escapes=part == HTML).get_template(name + part) if file else None
            for part, file in ((SUBJECT, subject), (TEXT, text), (HTML, html))
        ]

    def render(
        self, name: object, data: Mapping[str, Any] | None, locale: object, default: str, *, has_list: bool
    ) -> Content:
        if not isinstance(name, str):
            raise InvalidEmail(f"The email's template is a {type(name).__name__}. Give a name, such as 'receipt'.")
        if not isinstance(locale, str | None):
            raise InvalidEmail(f"The email's locale is a {type(locale).__name__}. Give text, such as 'pt_BR'.")
        parts = self._parts(name, next(iter(fallbacks(locale or "")), default), default)
        # The text would use up an iterator, such as read_list's, and leave nothing for the HTML.
        values = {key: list(one) if isinstance(one, Iterator) else one for key, one in (data or {}).items()}
        values[unsubscribe.NAME] = unsubscribe.MARK if has_list else _Undefined(name=unsubscribe.NAME)
        try:
            subject, text, html = (part and part.render(values).strip() for part in parts)
        except EachturnError:
            raise
        except Exception as error:
            raise self._explained(name, error) from None
        return Content(" ".join(filter(None, map(str.strip, str(subject).splitlines()))), text or None, html or None)

    def _explained(self, template: str, error: Exception) -> EachturnError:
        """Jinja2 rewrites a traceback so that its frames have the templates' own files and lines."""
        files = {str(path): file for file, path in self._files.paths.items()}
        frames = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
        places = [(files[path], line) for path, line in frames if path in files]
        file, line = places[-1] if places else (template + SUBJECT, 1)
        where = f"The template {FOLDER}/{file}, line {line},"
        if isinstance(error, UnfitValue):
            return InvalidEmail(f"{where} {error}", code="EMAIL_TEMPLATE_FAILED")
        if not isinstance(error, _MissingValue | jinja2.TemplateNotFound):
            said = f"{where} raised {type(error).__name__}. Check the types of the values that it uses there."
            return InvalidEmail(said, code="EMAIL_TEMPLATE_FAILED")
        # In `labels[row.kind]`, the name that is missing is a row's value. So only the template's own words are shown.
        source = self._files.paths[file].read_text(encoding="utf-8-sig")
        is_own = isinstance(error.name, str) and re.search(rf"(?<!\w){re.escape(error.name)}(?!\w)", source)
        name = f"`{error.name}`" if is_own else "a value"
        if isinstance(error, jinja2.TemplateNotFound):
            said = f"{where} takes {name} for a file, which {FOLDER}/ lacks."
            return SetupError(said) if is_own else InvalidEmail(said, code="EMAIL_TEMPLATE_FAILED")
        if error.name == unsubscribe.NAME:
            return SetupError(f"{where} {unsubscribe.NEEDS_A_LIST}")
        return InvalidEmail(
            f"{where} needs {name}, which is missing from data or None. Give it, or use the filter `default`.",
            code="EMAIL_PLACEHOLDER_MISSING",
        )

    def problems(self, default_locales: set[str]) -> Iterator[str]:
        """Compiles every file, and yields what would keep some row's email from being rendered."""
        files = self._files
        for default in sorted(one for one in default_locales if known_locale(one) is None):
            yield f"An Email's locale is {default!r}. Give a locale, such as 'en_GB' or 'pt'."
        defaults = [folder for one in default_locales for folder in files.folders_for(one)]
        environment = self._environment((), Locale("en"), escapes=True)
        for file, path in files.paths.items():
            try:
                environment.get_template(file)
            except BrokenTemplate as error:
                yield str(error)
                continue
            folder, _, name = file.partition("/")
            own, name = (files.folders_for(folder), name) if name and known_locale(folder) else ((), file)
            for other in meta.find_referenced_templates(environment.parse(path.read_text(encoding="utf-8-sig"))):
                if other and not files.find(other, [*own, *defaults]):
                    yield f"{FOLDER}/{file} uses {other!r}, which {FOLDER}/ lacks.{suggestion(other, files.paths)}"
            if name.endswith(SUBJECT):
                stem = name.removesuffix(SUBJECT)
                if not files.find(name, defaults):
                    yield f"{FOLDER}/{file} has no default for the other locales. Add {FOLDER}/{name}."
                elif not any(files.find(stem + part, defaults) for part in (TEXT, HTML)):
                    yield f"{FOLDER}/{file} has no body. Add {FOLDER}/{stem}{TEXT}, {stem}{HTML} or both."
