# The manual and the spec as one site: tox -e book. It opens from disk, and fetches nothing.
site_name: worldlemma
site_dir: build/book
use_directory_urls: false
hooks: [docs/.site/hooks.py]  # adds the spec's pages, and makes the navigation from the folders

theme:
  name: material
  font: false
  icon: {logo: material/function-variant}
  features: [navigation.tabs, navigation.sections, navigation.footer, toc.follow, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
extra_css: [book/book.css]
extra:
  generator: false
  polyfills: [book/iframe-worker.js]  # without one of this name, `offline` loads it from a CDN
plugins: [search, offline]

markdown_extensions:
  - attr_list
  - def_list
  - md_in_html
  - tables
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub's
