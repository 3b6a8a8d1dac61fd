# `python Resources/package.py lists` fills in the two lists.
set(scripts
  TetraMeshAtlas.py
  TetraMeshAtlasLib/__init__.py
  TetraMeshAtlasLib/build_tab.py
  TetraMeshAtlasLib/explore_tab.py
  TetraMeshAtlasLib/fit_tab.py
  TetraMeshAtlasLib/logic.py
  TetraMeshAtlasLib/panel.py
  TetraMeshAtlasLib/study_tabs.py
  )
set(resources
  Resources/Icons/TetraMeshAtlas.png
  Resources/UI/TetraMeshAtlas.ui
  )

slicerMacroBuildScriptedModule(
  NAME TetraMeshAtlas
  SCRIPTS ${scripts}
  RESOURCES ${resources}
  WITH_GENERIC_TESTS
  )

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT TetraMeshAtlas.py)
endif()
