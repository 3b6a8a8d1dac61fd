# `python Resources/package.py lists` fills in the two lists.
set(scripts
  AbdominalAtlas.py
  AbdominalAtlasLib/__init__.py
  AbdominalAtlasLib/atlas_tab.py
  AbdominalAtlasLib/build_tab.py
  AbdominalAtlasLib/logic.py
  AbdominalAtlasLib/panel.py
  AbdominalAtlasLib/register_tab.py
  AbdominalAtlasLib/segment_tab.py
  )
set(resources
  Resources/Icons/AbdominalAtlas.png
  Resources/UI/AbdominalAtlas.ui
  )

slicerMacroBuildScriptedModule(
  NAME AbdominalAtlas
  SCRIPTS ${scripts}
  RESOURCES ${resources}
  WITH_GENERIC_TESTS
  )

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT AbdominalAtlas.py)
endif()
